"""Run a script with bfloat16's rounding on a CPU that lacks it, to see what that does to learning.

python tools/emulate_bf16.py eapo_continuous.py --env-id Hopper-v4

Hardware multiplies bfloat16 numbers exactly, sums in float32 and rounds the sum. So does this, in
each nn.Linear, and many times faster than torch's own stand-in for that hardware.
"""

import runpy
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import linear


def rounded_linear(inputs: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """F.linear as autocast runs it. The casts also round the gradients on their way back."""
    if not torch.is_autocast_enabled("cpu"):
        return linear(inputs, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return linear(*(x.bfloat16().float() for x in (inputs, weight, bias))).bfloat16()


if __name__ == "__main__":
    if not (sys.argv[1:] and Path(sys.argv[1]).is_file()):
        raise SystemExit("error: give the path of a script, and then its flags")
    capabilities = {**torch.cpu.get_capabilities(), "avx512_bf16": True}
    torch.cpu.get_capabilities = lambda: capabilities  # type: ignore[assignment]
    torch.nn.functional.linear = rounded_linear  # type: ignore[assignment]
    sys.argv.pop(0)
    sys.path[0] = str(Path(sys.argv[0]).resolve().parent)  # as if Python had run the script
    runpy.run_path(sys.argv[0], run_name="__main__")
