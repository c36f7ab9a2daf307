"""Tiny versions of each experiment, and readers for what they leave behind."""

import json
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import pytest
import torch

import eapo_continuous
import eapo_procgen
import ppo_baseline
import sac_baseline

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = [eapo_continuous, eapo_procgen, ppo_baseline, sac_baseline]

COMMON = "--no-cuda --num-threads 1 --num-envs 2 --num-evals 0 --eval-episodes 2"
ON_POLICY = "--num-steps 8 --num-minibatches 2 --update-epochs 2"
MLP = "--env-id Hopper-v4 --actor-width 8 --critic-width 8"
CNN = "--env-id starpilot --eval-max-steps 6"
REPLAY = "--learning-starts 8 --batch-size 8 --buffer-size 200"
SWEEP = [sys.executable, str(ROOT / "tools" / "sweep.py")]
SWEEP_TINY = f"-- {COMMON} {ON_POLICY} --actor-width 8 --critic-width 8 --num-evals 1".split()


class Experiment(NamedTuple):
    script: ModuleType
    flags: str

    def argv(self, *more):
        return [*f"{COMMON} --total-timesteps 48 {self.flags}".split(), *map(str, more)]

    def args(self, *more):
        return self.script.parse_args(self.argv(*more))

    def train(self, folder, *more):
        self.script.main(self.argv("--run-dir", folder, *more))
        return folder

    def refusal(self, folder, *more):
        with pytest.raises(SystemExit) as stop:
            self.train(folder, *more)
        assert stop.value.code
        return str(stop.value.code)

    def command(self, *more):
        return [sys.executable, self.script.__file__, *self.argv(*more)]


EAPO = Experiment(eapo_continuous, f"{ON_POLICY} {MLP}")
EAPO_PROCGEN = Experiment(eapo_procgen, f"{ON_POLICY} {CNN}")
PPO = Experiment(ppo_baseline, f"{ON_POLICY} {MLP}")
PPO_PROCGEN = Experiment(ppo_baseline, f"{ON_POLICY} {CNN}")
SAC = Experiment(sac_baseline, f"{REPLAY} {MLP}")
EXPERIMENTS = {
    "eapo": EAPO,
    "eapo_procgen": EAPO_PROCGEN,
    "ppo": PPO,
    "ppo_procgen": PPO_PROCGEN,
    "sac": SAC,
}


def over(*names):
    return pytest.mark.parametrize("experiment", [EXPERIMENTS[name] for name in names], ids=names)


every_experiment = over(*EXPERIMENTS)
continuous = over("eapo", "ppo", "sac")
on_policy = over("eapo", "eapo_procgen", "ppo", "ppo_procgen")


def run(command, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run(list(map(str, command)), **options)


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def rows(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def config(folder):
    return json.loads((folder / "config.json").read_text())


def checkpoint(folder):
    return torch.load(folder / "checkpoint.pt", map_location="cpu", weights_only=True)


def same_weights(first, second):
    a, b = checkpoint(first)["agent"], checkpoint(second)["agent"]
    return all(torch.equal(a[name], b[name]) for name in a)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def build(experiment, args):
    """An on-policy agent and its loss, with a batch of real experience ready for the update."""
    script = experiment.script
    script.set_up_torch(args)
    frames = "Easy" in args.env_id
    make_envs = script.make_procgen_envs if frames else script.make_continuous_envs
    network = script.ImpalaAgent if frames else script.GaussianAgent
    if script is ppo_baseline:
        critics, estimate, loss = 1, script.ppo_advantages, script.ppo_loss
    else:
        critics, estimate, loss = 2, script.soft_advantages, script.eapo_loss
    agent = network(make_envs(args, [0]), args, critics).to(script.get_device(args))
    agent.critic_head.linear.reset_parameters()  # never zero, so its gradient reaches the trunk
    batch = script.allocate_batch(agent, make_envs(args, [0]), args)
    episodes = script.Episodes(make_envs(args, list(range(args.num_envs))))
    rollout = script.collect_rollout([episodes], agent, script.make_actor(agent.act, args), batch)
    for stored, computed in zip(
        (batch.advantages, batch.targets), estimate(rollout, args), strict=True
    ):
        stored.copy_(torch.from_numpy(computed))
    return agent, loss, batch, rollout


def flat(batch):
    return type(batch)(*(x.flatten(0, 1) for x in batch))
