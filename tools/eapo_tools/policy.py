"""Turns a run folder into a plain PyTorch policy."""

import json
import pickle
import sys
import uuid
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from . import scripts
from .families import FAMILIES, family_of


def flatten(space: Any, batch: Any) -> Tensor:
    """The scripts' `flatten`, in torch so that it can be exported."""
    if isinstance(space, spaces.Dict):
        return torch.cat([flatten(space[key], batch[key]) for key in sorted(space)], dim=1)
    if isinstance(space, spaces.Tuple):
        return torch.cat([flatten(*pair) for pair in zip(space, batch, strict=True)], dim=1)
    x = torch.as_tensor(batch)
    if x.ndim == 0 or x.shape[1:] != space.shape:
        raise ValueError(f"expected a batch of observations of shape {space.shape}, not {x.shape}")
    x = x.reshape(x.shape[0], -1)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
        ranges = zip(np.ravel(space.start).tolist(), np.ravel(counts).tolist(), strict=True)
        choices = [torch.arange(start, start + n, device=x.device) for start, n in ranges]
        x = torch.cat([x[:, i, None] == each for i, each in enumerate(choices)], dim=1)
    return x.float()


class Policy(nn.Module):
    """From a batch of raw observations to a batch of the environment's actions."""

    def __init__(self, agent: Any, task: Any, sample: bool) -> None:
        super().__init__()
        self.agent, self.sample, self.frames, self.rounds = agent, sample, task.frames, task.rounds
        self.observation_space, self.action_space = task.raw_obs_space, task.raw_action_space
        self.action_dtype = torch.from_numpy(np.zeros(0, self.action_space.dtype)).dtype
        self.centre = nn.Buffer(torch.tensor(task.centre, dtype=torch.float64))
        self.radius = nn.Buffer(torch.tensor(task.radius, dtype=torch.float64))
        self.low = nn.Buffer(torch.tensor(getattr(self.action_space, "low", -np.inf)).double())
        self.high = nn.Buffer(torch.tensor(getattr(self.action_space, "high", np.inf)).double())

    def forward(self, obs: Any) -> Tensor:
        obs = torch.as_tensor(obs) if self.frames else flatten(self.observation_space, obs)
        actions = self.agent.act(obs.to(self.centre.device), not self.sample)["env_actions"]
        actions = self.centre + self.radius * actions
        actions = actions.round() if self.rounds else actions
        actions = actions.reshape(obs.shape[0], *self.action_space.shape)
        return actions.clamp(self.low, self.high).to(self.action_dtype)


def import_script(path: Path) -> Any:
    """Under a name of its own, and without leaving a __pycache__ in the run folder."""
    script = ModuleType(f"{path.stem}_{uuid.uuid4().hex}")
    script.__file__, sys.modules[script.__name__] = str(path), script
    exec(compile(path.read_bytes(), path, "exec"), vars(script))
    return script


def load_policy(run_dir: str | Path, sample: bool = False) -> Policy:
    """The policy of a run folder, or of one of its kept checkpoints, on the CPU in float32.

    It takes the most likely action unless `sample` is set. This runs the folder's copy of its
    script, so load only folders that you trust.
    """
    path = Path(run_dir)
    folder = path.absolute().parent.parent if path.is_file() else path
    config = json.loads((folder / "config.json").read_text())
    if config["format_version"] > 1:
        script = import_script(folder / config["script_copy"])
    elif Path(config["script"]).stem in scripts.NAMES:  # format 1's scripts have another API
        script = import_script(scripts.FOLDER / config["script"])
    else:
        raise ValueError(f"{folder} is from a copy of a script older than version 0.4.0")
    args = script.make_args(script.read_config(path)["args"])
    args.job.cuda = args.job.bf16 = False
    checkpoint = script.read_checkpoint(script.locate(path)[1])
    if "task" in checkpoint:
        task, network = SimpleNamespace(**pickle.loads(checkpoint["task"])), checkpoint["network"]
    else:  # format 1 saved neither, so ask the simulator
        make_envs = getattr(script, FAMILIES[family_of(args.env_id)].make_envs)
        task = script.probe_task(make_envs, args, "Box", "Discrete")
        on_policy = "ImpalaAgent" if task.frames else "GaussianAgent"
        network = "SacAgent" if "buffer" in checkpoint else on_policy
    with torch.random.fork_rng([]):
        agent = getattr(script, network)(task, args)
    script.load_checkpoint(path, {"agent": agent})
    return Policy(agent, task, sample).requires_grad_(False).eval()
