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
import eapo_discrete
import eapo_procgen
import eapo_trpo
import ppo_baseline
import sac_baseline
from eapo_tools.policy import import_script

ROOT = Path(__file__).resolve().parent.parent
SCRIPTS = [eapo_continuous, eapo_procgen, eapo_discrete, eapo_trpo, ppo_baseline, sac_baseline]
scripts_by_name = {Path(script.__file__).name: script for script in SCRIPTS}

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
        with pytest.raises(self.script.RunError) as stop:
            self.train(folder, *more)
        return str(stop.value)

    def exit_code(self, folder, *more):
        with pytest.raises(SystemExit) as stop:
            self.train(folder, *more)
        return stop.value.code

    def evaluate(self, folder, *more):
        return self.script.main(["--run-dir", str(folder), "--evaluate", *map(str, more)])

    def command(self, *more):
        return [sys.executable, self.script.__file__, *self.argv(*more)]


EAPO = Experiment(eapo_continuous, f"{ON_POLICY} {MLP}")
EAPO_PROCGEN = Experiment(eapo_procgen, f"{ON_POLICY} {CNN}")
DISCRETE = Experiment(eapo_discrete, f"{ON_POLICY} {MLP} --env-id CartPole-v1")
TRPO = Experiment(eapo_trpo, f"{ON_POLICY} {MLP}")
PPO = Experiment(ppo_baseline, f"{ON_POLICY} {MLP}")
PPO_PROCGEN = Experiment(ppo_baseline, f"{ON_POLICY} {CNN}")
SAC = Experiment(sac_baseline, f"{REPLAY} {MLP}")
TUNED = Experiment(eapo_continuous, f"{EAPO.flags} --preset tuned --kl-limit 1e-9")  # always binds
EXPERIMENTS = {
    "eapo": EAPO,
    "eapo_procgen": EAPO_PROCGEN,
    "discrete": DISCRETE,
    "trpo": TRPO,
    "ppo": PPO,
    "ppo_procgen": PPO_PROCGEN,
    "sac": SAC,
}


def over(*names):
    known = EXPERIMENTS | {"tuned": TUNED}
    return pytest.mark.parametrize("experiment", [known[name] for name in names], ids=names)


every_experiment = over(*EXPERIMENTS)
continuous = over("eapo", "trpo", "ppo", "sac")
on_policy = over("eapo", "eapo_procgen", "discrete", "ppo", "ppo_procgen")


def run(command, **options):
    options = {"capture_output": True, "text": True, "timeout": 600} | options
    return subprocess.run(list(map(str, command)), **options)


def scores_only(row):
    return {name: x for name, x in row.items() if name.startswith(("eval", "global_step"))}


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


def make_envs(script, args, seeds):
    if script is eapo_discrete:
        return script.make_discrete_envs(args, seeds)
    frames = "Easy" in args.env_id
    return (script.make_procgen_envs if frames else script.make_continuous_envs)(args, seeds)


def make_agent(script, args):
    task = make_envs(script, args, [0]).task
    name = {sac_baseline: "SacAgent", eapo_discrete: "CategoricalAgent"}.get(
        script, "GaussianAgent"
    )
    return getattr(script, "ImpalaAgent" if task.frames else name)(task, args).to(args.job.device)


def collect(script, pools, agent, args):
    rollout, act = script.Batch(), script.make_actor(agent.act, args)
    script.store(rollout, script.collect_rollout(pools, agent, act, args), args)
    return rollout


def build(experiment, args):
    """An on-policy agent and its loss, with a rollout of real experience ready for the update."""
    script = experiment.script
    script.set_up_torch(args)
    if script is ppo_baseline:
        estimate, loss = script.ppo_advantages, script.ppo_loss
    else:
        estimate, loss = (
            script.soft_advantages,
            script.critic_loss if script is eapo_trpo else script.eapo_loss,
        )
    agent = make_agent(script, args)
    agent.critic_head.linear.reset_parameters()  # never zero, so its gradient reaches the trunk
    rollout = collect(script, [make_envs(script, args, list(range(args.num_envs)))], agent, args)
    script.store(rollout, estimate(rollout, args), args)
    return agent, loss, rollout


def changed(batch, **fields):
    return type(batch)(**vars(batch) | fields)


def flat(rollout, count=None):
    return type(rollout)(**{name: x.flatten(0, 1)[:count] for name, x in vars(rollout).items()})


def edited_copy(experiment, name, *replacements):
    """The experiment, on a copy of its script in the working folder with these edits."""
    source = Path(experiment.script.__file__).read_text()
    for old, new in replacements:
        assert source.count(old) == 1, old
        source = source.replace(old, new)
    Path(f"{name}.py").write_text(source)
    return experiment._replace(script=import_script(Path(f"{name}.py").absolute()))
