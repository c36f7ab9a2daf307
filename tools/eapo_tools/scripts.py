"""The shipped scripts, and the line that divides each into its method and the shared tail."""

import hashlib
import importlib
import sys
from pathlib import Path
from typing import Any

NAMES = [
    "eapo_continuous",
    "eapo_procgen",
    "eapo_discrete",
    "eapo_trpo",
    "ppo_baseline",
    "sac_baseline",
]
DIVIDER = "\n# =================="
# the root of a clone, or site-packages
FOLDER = next(p for p in Path(__file__).resolve().parents if (p / f"{NAMES[0]}.py").exists())


def split(text: str) -> tuple[str, str]:
    method, divider, tail = text.partition(DIVIDER)
    return method, divider + tail


def method_hash(script: Path) -> str:
    """What a run of this script adds to `sources` in its config.json."""
    return hashlib.sha256(script.read_bytes().partition(DIVIDER.encode())[0]).hexdigest()[:12]


def load(name: str) -> Any:
    sys.path += {str(FOLDER)} - set(sys.path)
    return importlib.import_module(name)


def steps_per_row(name: str, *flags: str) -> int:
    """The environment steps that one row of a run's metrics covers."""
    args = (script := load(name)).parse_args(list(flags))
    return script.STEPS_PER_ROW if name == "sac_baseline" else args.num_envs * args.num_steps
