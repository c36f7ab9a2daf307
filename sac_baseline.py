"""Soft Actor-Critic (arXiv 1812.05905), the off-policy maximum-entropy baseline.

Two soft Q-functions learn from a replay buffer, against slowly moving copies of themselves. A
tanh-squashed Gaussian policy maximises min(Q1, Q2) - alpha * log pi, and the temperature alpha
is tuned towards a target entropy. The defaults are CleanRL's.

    python sac_baseline.py --env-id HalfCheetah-v4
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle torch threads give way to the simulator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

STEPS_PER_ROW = 500


@dataclasses.dataclass
class Args:
    env_id: str = "HalfCheetah-v4"
    """an envpool or gymnasium id; my_module:MyEnv-v0 imports my_module first"""
    env_kwargs: Json = dataclasses.field(default_factory=dict)
    """options for the task, such as '{"g": 9.81}'"""
    seed: Whole = 1
    """seeds the weights, the sampling and every environment"""
    exp_name: str = Path(__file__).stem
    """names this method in run folders, wandb and reports"""
    total_timesteps: Count = 1_000_000
    """environment steps to train for, summed over the environments"""
    init_from: str | None = None
    """start from the weights and statistics of this run folder or kept checkpoint"""

    # SAC
    alpha: Annotated[Positive, tyro.conf.arg(aliases=["--tau"])] = 0.2
    """the temperature, or its first value with --autotune"""
    autotune: bool = True
    """tune the temperature towards an entropy of -1 per action dimension"""
    gamma: Fraction = 0.99
    """the discount"""
    polyak: Fraction = 0.005
    """how far each target update moves the target networks (CleanRL's --tau)"""
    num_envs: Size = 1
    """parallel environments"""
    buffer_size: Count = 1_000_000
    """transitions in the replay buffer"""
    batch_size: Count = 256
    """transitions in each update"""
    learning_starts: Whole = 5_000
    """steps of uniformly random actions before the first update"""
    updates_per_step: Positive = 1.0
    """critic updates per environment step, whatever --num-envs is"""
    policy_lr: NonNegative = 3e-4
    """the policy's learning rate"""
    q_lr: NonNegative = 1e-3
    """the learning rate of the critics and the temperature"""
    policy_frequency: Count = 2
    """after this many critic updates, make as many policy updates"""
    target_network_frequency: Count = 1
    """critic updates between target updates"""

    # Network
    actor_width: Size = 256
    """units in each of the policy's two hidden layers"""
    critic_width: Size = 256
    """units in each of a critic's two hidden layers"""
    scale_actions: bool = True
    """the policy acts from -1 to 1, and the task gets that stretched over its own bounds"""

    job: Job = dataclasses.field(
        default_factory=lambda: Job(eval_episodes=20, checkpoint_seconds=120)
    )
    """evaluation, logging and hardware, which may change when a run resumes"""

    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on the task: none."""
        return {}

    def resolve(self) -> None:
        self.env_id = registered_id(self.env_id)
        require(self.buffer_size >= self.num_envs, "--buffer-size is smaller than --num-envs")


def make_continuous_envs(args: Args, seeds: list[int], **options: Any) -> Envs:
    envs = make_vector_env(args, seeds, wrappers=[], **options)
    return Envs(envs, seeds, args.scale_actions)


# ---------------------------------------- Networks ----------------------------------------
# Shapes: N environments, B samples, O observation dimensions, A action dimensions.


class Squash(nn.Module):
    """Maps the real line onto the action bounds with tanh."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        low, high = torch.tensor(np.stack([space.low, space.high]), dtype=torch.float32)
        require((high - low).log().isfinite().all(), f"tanh needs finite bounds, not {space}")
        self.centre, self.radius = nn.Buffer((high + low) / 2), nn.Buffer((high - low) / 2)

    def forward(self, x: Tensor) -> Tensor:
        return self.centre + self.radius * x.tanh()

    def log_slope(self, x: Tensor) -> Tensor:
        """log |det d forward / dx|, [B]. This form of log(1 - tanh^2) never saturates."""
        return (self.radius.log() + 2 * (math.log(2) - x - F.softplus(-2 * x))).sum(-1)


class SquashedGaussian(nn.Module):
    """The policy: a Gaussian with a state-dependent sigma, passed through tanh."""

    def __init__(self, obs_size: int, space: gym.spaces.Box, width: int) -> None:
        super().__init__()
        self.squash = Squash(space)
        self.net = nn.Sequential(
            nn.Linear(obs_size, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, width),
            nn.ReLU(inplace=True),
            nn.Linear(width, 2 * space.shape[0]),
        )

    def forward(self, obs: Tensor, deterministic: bool = False) -> tuple[Tensor, Tensor]:
        """A reparameterised action [B, A] and its exact log-density [B]."""
        mean, raw_sigma = self.net(obs).chunk(2, dim=-1)
        log_sigma = -1.5 + 3.5 * raw_sigma.tanh()  # from -5 to 2
        noise = torch.zeros_like(mean) if deterministic else torch.randn_like(mean)
        x = mean + log_sigma.exp() * noise
        log_prob = (-0.5 * (noise.square() + math.log(2 * math.pi)) - log_sigma).sum(-1)
        return self.squash(x), log_prob - self.squash.log_slope(x)


class TwinLinear(nn.Module):
    """Two independent linear layers as one batched product, initialised as nn.Linear is."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        bound = inputs**-0.5
        self.weight = nn.Parameter(torch.empty(2, inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(2, 1, outputs).uniform_(-bound, bound))

    def forward(self, x: Tensor) -> Tensor:
        return torch.baddbmm(self.bias, x, self.weight)


class TwinQ(nn.Module):
    """Both soft Q-functions. They see actions scaled to +-1, whatever the bounds."""

    def __init__(self, obs_size: int, space: gym.spaces.Box, args: Args) -> None:
        super().__init__()
        self.bounds, self.low_precision, width = Squash(space), args.job.autocast, args.critic_width
        self.net = nn.Sequential(
            TwinLinear(obs_size + space.shape[0], width),
            nn.ReLU(inplace=True),
            TwinLinear(width, width),
            nn.ReLU(inplace=True),
            TwinLinear(width, 1),
        )

    def forward(self, obs: Tensor, action: Tensor) -> Tensor:
        """Q1 and Q2, [2, B]."""
        x = torch.cat([obs, (action - self.bounds.centre) / self.bounds.radius], dim=-1)
        *hidden_layers, head = self.net
        with self.low_precision():
            x = x.expand(2, -1, -1)
            for layer in hidden_layers:
                x = layer(x)
        return head(x.float()).squeeze(-1)


class SacAgent(nn.Module):
    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        (obs_size,), space = task.obs_shape, task.action_space
        self.actor = SquashedGaussian(obs_size, space, args.actor_width)
        self.q = TwinQ(obs_size, space, args)
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.target_entropy = (self.actor.squash.radius.log() - 1).sum().item()
        self.obs_range = nn.Buffer(torch.tensor([[3e38], [-3e38]]).repeat(1, obs_size))  # empty

    def widen_obs_range(self, obs: Tensor) -> None:
        low, high = self.obs_range
        torch.minimum(low, obs.amin(0), out=low)
        torch.maximum(high, obs.amax(0), out=high)

    def act(self, obs: Tensor, deterministic: bool = False) -> dict[str, Tensor]:
        """An input that never varied in training is held there, as its weights are untrained."""
        low, high = self.obs_range
        actions, log_probs = self.actor(torch.where(low == high, low, obs), deterministic)
        return {"env_actions": actions, "log_probs": log_probs}


# ------------------------------------- Replay buffer --------------------------------------


class Transitions(NamedTuple):
    obs: Tensor  # [B, O]
    actions: Tensor  # [B, A]
    rewards: Tensor  # [B]
    next_obs: Tensor  # [B, O]
    terminated: Tensor  # [B], 0 on a time-out


class ReplayBuffer:
    """A ring on the device with one row per transition, so that adding or sampling is one copy."""

    def __init__(self, task: Task, args: Args) -> None:
        (obs_size,) = task.obs_shape
        self.widths = [obs_size, task.action_space.shape[0], 1, obs_size, 1]
        require_memory(4 * args.buffer_size * sum(self.widths), "--buffer-size", args)
        self.rows = torch.zeros(args.buffer_size, sum(self.widths), device=args.job.device)
        self.added = 0
        self.size = torch.tensor(0, device=args.job.device)  # a CUDA graph would freeze an int

    def add(self, *fields: Any, real: np.ndarray) -> None:
        """Append the real steps. The fields are those of Transitions, each [N, ...]."""
        new = torch.from_numpy(np.column_stack(fields)[real].astype(np.float32))
        start = self.added % len(self.rows)
        before_wrap = min(len(new), len(self.rows) - start)
        self.rows[start : start + before_wrap] = new[:before_wrap]
        if before_wrap < len(new):
            self.rows[: len(new) - before_wrap] = new[before_wrap:]
        self.added += len(new)
        self.size.fill_(min(self.added, len(self.rows)))

    def sample(self, count: int) -> Transitions:
        return self.read(torch.randint(2**62, (count,), device=self.rows.device) % self.size)

    def since(self, step: int) -> Transitions:
        first = max(step, self.added - len(self.rows))
        return self.read(torch.arange(first, self.added) % len(self.rows))

    def read(self, indices: Tensor) -> Transitions:
        obs, actions, rewards, next_obs, terminated = self.rows[indices].split(self.widths, dim=1)
        return Transitions(obs, actions, rewards[:, 0], next_obs, terminated[:, 0])

    def state_dict(self) -> dict[str, Any]:
        return {"rows": self.rows[: self.added].to("cpu", copy=True), "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.added = state["added"]
        self.rows[: self.added] = state["rows"]
        self.size.fill_(len(state["rows"]))


# ----------------------------------------- Losses -----------------------------------------


def soft_bellman_target(agent: SacAgent, batch: Transitions, args: Args) -> Tensor:
    """r + gamma * (min Q'(s', a') - alpha * log pi(a' | s')), [B]. A time-out bootstraps."""
    with torch.no_grad():
        action, log_prob = agent.actor(batch.next_obs)
        value = agent.target_q(batch.next_obs, action).amin(0) - agent.log_alpha.exp() * log_prob
        return batch.rewards + args.gamma * (1 - batch.terminated) * value


def q_loss(agent: SacAgent, batch: Transitions, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    q = agent.q(batch.obs, batch.actions)  # [2, B]
    errors = (q - soft_bellman_target(agent, batch, args)).square().mean(1)
    terms = {"qf1_values": q[0].mean(), "qf2_values": q[1].mean()}
    terms |= {"qf1_loss": errors[0], "qf2_loss": errors[1], "qf_loss": errors.mean()}
    return errors.sum(), {name: term.detach() for name, term in terms.items()}


def policy_loss(agent: SacAgent, obs: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
    """The actor's loss plus the temperature's. Neither has a gradient in the other's weights."""
    action, log_prob = agent.actor(obs)
    alpha, entropy = agent.log_alpha.exp(), -log_prob.mean()
    terms = {"alpha": alpha, "entropy": entropy}
    terms["actor_loss"] = -agent.q(obs, action).amin(0).mean() - alpha.detach() * entropy
    terms["alpha_loss"] = alpha * (entropy.detach() - agent.target_entropy)
    loss = terms["actor_loss"] + terms["alpha_loss"]
    return loss, {name: term.detach() for name, term in terms.items()}


# ---------------------------------------- Training ----------------------------------------


def make_sac_optimizers(agent: SacAgent, args: Args) -> dict[str, torch.optim.Adam]:
    return {
        "q_optimizer": make_adam(agent.q.parameters(), args.q_lr, 1e-8, args),
        "actor_optimizer": make_adam(agent.actor.parameters(), args.policy_lr, 1e-8, args),
        "alpha_optimizer": make_adam([agent.log_alpha], args.q_lr, 1e-8, args),
    }


def descend(loss: Tensor, *optimizers: torch.optim.Adam) -> None:
    """One step, with gradients for these optimisers' weights only."""
    for optimizer in optimizers:
        optimizer.zero_grad()
    loss.backward(inputs=[p for o in optimizers for p in o.param_groups[0]["params"]])
    for optimizer in optimizers:
        optimizer.step()


def cycle_length(args: Args) -> int:
    """The critic updates after which the pattern of policy and target updates repeats."""
    return math.lcm(args.policy_frequency, args.target_network_frequency)


def cycles_due(step: int, args: Args) -> int:
    """How many update cycles should have run by this environment step."""
    return int(max(step - args.learning_starts, 0) * args.updates_per_step) // cycle_length(args)


def make_update_cycle(
    agent: SacAgent, optimizers: dict[str, torch.optim.Adam], buffer: ReplayBuffer, args: Args
) -> Callable[[], dict[str, Tensor]]:
    """Sampling and every update of one cycle: on CUDA, a single graph."""
    q_optimizer, *policy_optimizers = list(optimizers.values())[: 3 if args.autotune else 2]
    q_loss_fn, policy_loss_fn = compiled(q_loss, args), compiled(policy_loss, args)
    weights = list(agent.q.parameters())
    target_weights: list[Tensor] = list(agent.target_q.parameters())

    def update_cycle() -> dict[str, Tensor]:
        for i in range(1, cycle_length(args) + 1):
            batch = buffer.sample(args.batch_size)
            loss, q_terms = q_loss_fn(agent, batch, args)
            descend(loss, q_optimizer)
            if i % args.policy_frequency == 0:
                agent.q.requires_grad_(False)  # or compiled code computes their gradients too
                for _ in range(args.policy_frequency):
                    loss, policy_terms = policy_loss_fn(agent, batch.obs)
                    descend(loss, *policy_optimizers)
                agent.q.requires_grad_(True)
            if i % args.target_network_frequency == 0:
                torch._foreach_lerp_(target_weights, [w.detach() for w in weights], args.polyak)
        return q_terms | policy_terms

    return graphed(update_cycle, args)


def collect_step(envs: Envs, act: Callable, buffer: ReplayBuffer, args: Args) -> None:
    """Step each environment once and keep the real transitions."""
    obs, space = envs.obs, envs.task.action_space
    if buffer.added < args.learning_starts:
        uniform = torch.rand(len(obs), *space.shape).numpy()
        actions = torch.from_numpy(space.low + (space.high - space.low) * uniform)
    else:
        actions = act(obs)["env_actions"].cpu()
    envs.send(actions)
    step = envs.receive()
    buffer.add(obs, actions, step["rewards"], envs.obs, step["terminated"], real=step["real"])


def train_until(
    step: int, collect: Callable, update_cycle: Callable, buffer: ReplayBuffer, args: Args
) -> dict[str, float]:
    """Alternate between acting and updating. Returns the last update's terms."""
    terms, rollout_seconds = {}, 0.0
    while buffer.added < step:
        cycles_done, start = cycles_due(buffer.added, args), time.perf_counter()
        collect()
        rollout_seconds += time.perf_counter() - start
        for _ in range(cycles_due(buffer.added, args) - cycles_done):
            terms = update_cycle()
        if (
            args.job.device == "cuda"
        ):  # acting would wait anyway; this books the wait as update time
            torch.cuda.synchronize()
    losses = {f"losses/{name}": term.item() for name, term in terms.items()}
    return losses | {"time/rollout": rollout_seconds}


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, or score a saved run. Returns the final scores."""
    args = parse_args(argv)
    set_up_torch(args)
    task = probe_task(make_continuous_envs, args, "Box")
    agent = SacAgent(task, args).to(args.job.device)
    evaluator = Evaluator(agent, task, args, eval=make_continuous_envs)
    if args.job.evaluate:
        return evaluate_saved_run(evaluator, args)

    buffer = ReplayBuffer(task, args)
    optimizers = make_sac_optimizers(agent, args)
    act = make_actor(compiled(agent.act, args), args)
    update_cycle = make_update_cycle(agent, optimizers, buffer, args)

    with open_run(args, evaluator, agent=agent, buffer=buffer, **optimizers) as run:
        if not args.autotune:  # --init-from brings the other run's temperature
            agent.log_alpha.data.fill_(math.log(args.alpha))
        (envs,), ranged = run.start_envs(make_continuous_envs, overlap=False), 0
        collect = partial(collect_step, envs, act, buffer, args)
        while run.keep_training():
            step = min(run.step + STEPS_PER_ROW, args.total_timesteps)
            metrics = train_until(step, collect, update_cycle, buffer, args)
            agent.widen_obs_range(buffer.since(ranged).obs)
            ranged = buffer.added
            metrics |= episode_metrics([envs]) | {"charts/learning_rate": args.policy_lr}
            run.log(metrics, steps=buffer.added - run.step)
    return run.final_scores()


# ================== The method ends here. What follows only keeps a run. ==================
# It is the same text in every script, and an edit to it does not count as a new method.

import ast
import contextlib
import ctypes
import difflib
import errno
import fcntl
import hashlib
import importlib.metadata
import itertools
import json
import multiprocessing
import pickle
import random
import re
import resource
import shlex
import signal
import subprocess
import sys
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Annotated
from unittest import mock

with contextlib.suppress(OSError):
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)  # MuJoCo renders only if this precedes envpool

import envpool
import gymnasium as gym
import tyro
from gymnasium import spaces
from PIL import Image, ImageOps
from tqdm import tqdm


class RunError(Exception):
    """Why a run cannot start or go on. The command line shows it in one line."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def flag(kind: type, allowed: str, accepts: Callable) -> Any:
    """A flag type that reads 1e7 and 10,000,000, but not 64,64. `parse_args` raises refusals."""

    def parse(words: list[str]) -> Any:
        with contextlib.suppress(ValueError, TypeError, OverflowError, SyntaxError):
            grouped = kind is int and re.fullmatch(r"\d{1,3}(,\d{3})+", words[0])
            text = words[0].replace(",", "") if grouped else words[0]
            read: Any = ast.literal_eval if text[:2] == "{'" else json.loads  # a wandb sweep's
            value = read(text) if kind is dict else float(text)
            if kind(value) == value != math.inf and accepts(value):
                return kind(value)
        return RunError(f"{words[0]} is not {allowed}")

    spec = tyro.constructors.PrimitiveConstructorSpec
    return spec(1, kind.__name__.upper(), parse, lambda x: x is not None, lambda x: [str(x)])


Whole = Annotated[int, flag(int, "a whole number from 0 to 1e19", lambda x: 0 <= x <= 1e19)]
Count = Annotated[int, flag(int, "a whole number above 0", lambda x: x > 0)]
Size = Annotated[int, flag(int, "a whole number from 1 to 32,768", lambda x: 0 < x <= 2**15)]
Positive = Annotated[float, flag(float, "above 0", lambda x: x > 0)]
NonNegative = Annotated[float, flag(float, "0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, flag(float, "between 0 and 1", lambda x: 0 <= x <= 1)]
Growth = Annotated[float, flag(float, "1 or more", lambda x: x >= 1)]
Json = Annotated[dict, flag(dict, 'a JSON object, such as {"g": 9.81}', lambda x: True)]

NETWORK_FLAGS = {  # these say what the weights mean, so --init-from brings them along
    *("actor_width", "critic_width", "critic_norm", "squash", "scale_actions"),
    *("width_multiplier", "average_pool"),
}


@dataclasses.dataclass
class Job:
    run_dir: str | None = None  # the run's folder, resumed if it exists; by default under runs/
    evaluate: bool = False  # score the folder or kept checkpoint at --run-dir, and do not train
    deterministic: bool = False  # with --evaluate, take the most likely action
    num_evals: Whole = 10  # evenly spaced evaluations, the last at the end
    eval_episodes: Size = 100  # episodes in each evaluation
    eval_max_steps: Count = 10_000  # an evaluation episode that has not ended is cut here
    capture_video: bool = False  # record one episode of the final policy
    checkpoint_seconds: NonNegative = 15.0  # time between checkpoints, and between wandb's updates
    keep_checkpoints: bool = False  # keep the policy of each evaluation in checkpoints/
    track: bool = False  # log to wandb as well as to the run's folder
    wandb_project_name: str = "eapo"  # the wandb project
    wandb_entity: str | None = None  # the wandb team or user
    async_envs: bool = False  # give each environment of a gymnasium task its own process
    cuda: bool = True  # use the GPU if there is one
    compile: bool = True  # on CUDA, run the policy and the loss through torch.compile
    cudagraphs: bool = True  # on CUDA, replay acting and updating as CUDA graphs
    bf16: bool = True  # run the critics' hidden layers or the CNN in bfloat16, where it is fast
    torch_deterministic: bool = True  # use deterministic kernels, so that a seed fixes the weights
    num_threads: Size | None = None  # CPU threads; by default the cores that this process may use

    @property
    def device(self) -> str:
        return "cuda" if self.cuda and torch.cuda.is_available() else "cpu"

    @property
    def graphs(self) -> bool:
        return self.cudagraphs and self.device == "cuda"

    @property
    def threads(self) -> int:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return self.num_threads or cores or 1

    @property
    def autocast(self) -> partial[torch.autocast]:
        fast = torch.cpu.get_capabilities().get("avx512_bf16", False)
        if self.device == "cuda":
            fast = torch.cuda.is_bf16_supported(including_emulation=False)
        return partial(torch.autocast, self.device, torch.bfloat16, self.bf16 and fast, False)


def get_flags(args: Args) -> dict[str, Any]:
    """Every flag as it reads back from config.json, where a tuple is a list and a path is text."""
    flags = dataclasses.asdict(args)
    return json.loads(json.dumps(flags.pop("job") | flags, default=str))


def get_settings(args: Args) -> dict[str, Any]:
    """The flags that define the experiment."""
    return {k: x for k, x in get_flags(args).items() if k in vars(args) and k != "total_timesteps"}


def make_args(flags: dict[str, Any]) -> Args:
    """The inverse of `get_flags`. It leaves out the flags that this script does not have."""
    args = Args()
    for group in args, args.job:
        for name in vars(group).keys() & flags.keys():
            usual, value = getattr(group, name), flags[name]
            setattr(group, name, type(usual)(value) if isinstance(usual, tuple | Path) else value)
    return args


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: the first pass finds the saved run, task or preset that gives the defaults."""
    line = "\0".join(["", *(sys.argv[1:] if argv is None else argv), ""])
    for name in (name for name, value in get_flags(Args()).items() if isinstance(value, bool)):
        with_value = f"(?i)\0--({name.replace('_', '[-_]')})[=\0](?:(true|1)|false|0)(?=\0)"
        line = re.sub(with_value, lambda m: f"\0--{'' if m[2] else 'no-'}{m[1]}", line)
    parse = partial(tyro.cli, Args, args=line.split("\0")[1:-1], config=[tyro.conf.OmitArgPrefixes])
    typed = parse(description=__doc__)
    for name, value in (vars(typed) | vars(job := typed.job)).items():
        require(not isinstance(value, RunError), f"--{name.replace('_', '-')} {value}")
    require(job.run_dir or not job.evaluate, "--evaluate needs --run-dir")
    require(job.evaluate or not job.deterministic, "--deterministic needs --evaluate")
    if job.run_dir and (job.evaluate or Path(job.run_dir, "config.json").exists()):
        defaults = read_config(job.run_dir)["args"]
        defaults["capture_video"] &= not job.evaluate
    else:
        defaults = typed.defaults()
        if typed.init_from:  # a flag that the other run lacks was at its default
            parent = vars(make_args(read_config(typed.init_from)["args"]))
            defaults = defaults | {name: parent[name] for name in NETWORK_FLAGS & parent.keys()}
    args = parse(default=make_args(defaults))
    args.resolve()
    return args


# -------------------------------------- Environments --------------------------------------

with mock.patch.dict(gym.registry, clear=True):  # gymnasium's own tasks, without the user's
    STOCK_TASKS = dict(importlib.reload(gym.envs).registry)
warnings.filterwarnings("ignore", ".*Box .* precision lowered")  # envpool's own spaces set this off


def draw_seeds(seed: int, stream: str, step: int, count: int) -> list[int]:
    """Unrelated int32 seeds for each run, purpose and resume. `seed + i` would overlap."""
    purpose = ["torch", "train", "eval", "video"].index(stream)
    return (np.random.SeedSequence([seed, purpose, step]).generate_state(count) >> 1).tolist()


def registered_id(env_id: str) -> str:
    known = {name.lower(): name for name in [*gym.registry, *envpool.list_all_envs()]}
    if ":" in env_id or env_id in gym.registry:
        return env_id
    game = re.sub("(easy|hard|extreme|memory|exploration)-v0", "", env_id.lower())
    require(f"{game}easy-v0" not in known, f"{env_id} is a Procgen game: use eapo_procgen.py")
    if env_id.lower() not in known:
        near = [known[name] for name in difflib.get_close_matches(env_id.lower(), known, n=5)]
        raise RunError(f"unknown --env-id {env_id}. Nearest ids: {', '.join(near) or 'none'}")
    return known[env_id.lower()]


class OnlySuccess(gym.Wrapper):
    """Drops the rest of `info`, which a vector environment could fail to merge."""

    def reset(self, **options: Any) -> tuple:
        return self.env.reset(**options)[0], {}

    def step(self, action: Any) -> tuple:
        *outcome, info = self.env.step(action)
        return *outcome, {key: float(info[key]) for key in ("is_success", "success") if key in info}


def make_vector_env(args: Args, seeds: list[int], wrappers: Any = (), **options: Any) -> Any:
    """From envpool, unless the user has registered the id, wraps it or sets gymnasium's options."""
    env_id, count, options = args.env_id, len(seeds), options | args.env_kwargs
    pooled = env_id in envpool.list_all_envs() and not wrappers
    if pooled and env_id in gym.registry:
        pooled = gym.registry[env_id] == STOCK_TASKS.get(env_id)
        pooled &= args.env_kwargs.keys() <= set(envpool.make_spec(env_id).config._fields)
    if pooled:
        share = math.ceil(args.job.threads * count / args.num_envs)
        options["num_threads"] = min(share, args.job.threads, count)
        return envpool.make_gymnasium(env_id, num_envs=count, env_seed=seeds, **options)

    def make_env(seed: int) -> gym.Env:
        random.seed(seed)  # some tasks draw from the global generators
        np.random.seed(seed)
        env = gym.make(env_id, **options)
        for wrapper in wrappers:
            env = wrapper(env)
        return OnlySuccess(env)

    sys.path += {os.getcwd()} - set(sys.path)  # where my_module is likely to be
    vector = gym.vector.AsyncVectorEnv if args.job.async_envs else gym.vector.SyncVectorEnv
    return vector([partial(make_env, seed) for seed in seeds])


def flatten(space: Any, batch: Any) -> np.ndarray:
    """gymnasium's flatten on a whole batch. Keys are sorted, so that both back ends agree."""
    if isinstance(space, spaces.Box):
        return batch.reshape(len(batch), -1)
    if isinstance(space, spaces.Discrete):
        return batch[:, None] == space.start + np.arange(space.n)
    if isinstance(space, spaces.Dict):
        return np.hstack([flatten(space[key], batch[key]) for key in sorted(space)])
    if isinstance(space, spaces.Tuple):
        return np.hstack([flatten(*pair) for pair in zip(space, batch, strict=True)])
    return np.array([spaces.flatten(space, item) for item in batch])


class Task:
    """A task's spaces: raw, and as the agent sees them. The task gets centre + radius * action."""

    def __init__(self, envs: Any, scale: bool, frames: bool = False, obs_space: Any = None) -> None:
        self.raw_obs_space = obs_space or envs.single_observation_space  # a Dict may drop entries
        self.frames = frames  # images, which stay as they are
        self.raw_action_space = self.action_space = raw = envs.single_action_space
        self.pooled = hasattr(envs, "send")  # envpool
        require(self.raw_obs_space.is_np_flattenable, f"cannot flatten {self.raw_obs_space}")
        size = spaces.flatdim(self.raw_obs_space)
        self.obs_shape: Any = self.raw_obs_space.shape if frames else (size,)
        self.centre, self.radius, self.rounds = np.ravel(getattr(raw, "start", 0)), 1, False
        if isinstance(raw, spaces.Box):
            bounds = np.stack([raw.low, raw.high]).reshape(2, -1).astype(float)
            scaled = scale & (abs(bounds) < 1e30).all(0)  # some write infinity as 3e38
            self.action_space = spaces.Box(*np.where(scaled, [[-1], [1]], bounds), dtype=np.float64)
            low, high = np.where(scaled, bounds, [[-1], [1]])
            self.centre, self.radius = (high + low) / 2, (high - low) / 2
            self.rounds = scale and not np.issubdtype(raw.dtype, np.floating)


def finite(x: np.ndarray, what: str) -> np.ndarray:
    if not math.isfinite(x.sum()):
        raise FloatingPointError(f"non-finite {what}")
    return x


class Envs:
    """A vector environment as the agent sees it, and the scores of its episodes.

    An episode's last step returns its final observation. The step after it is a filler: it
    ignores the action, pays nothing and returns the next episode's first observation.
    """

    def __init__(self, envs: Any, seeds: list[int], scale: bool, **view: Any) -> None:
        self.envs, self.task, self.close = envs, Task(envs, scale, **view), envs.close
        self.seconds, self.scores = 0.0, list[tuple]()
        self.reset(seeds)

    def reset(self, seeds: list[int]) -> None:
        if not self.task.pooled:  # envpool is seeded once, when it is made
            self.envs.reset(seed=seeds)
        self.observe(self.envs.reset()[0])
        self.ended = np.zeros(len(seeds), bool)  # the next step of these is a filler
        self.returns, self.lengths = np.zeros((2, len(seeds)))

    def observe(self, obs: Any) -> None:
        if not self.task.frames:
            obs = finite(flatten(self.task.raw_obs_space, obs).astype(np.float32), "observation")
        self.obs = torch.from_numpy(obs)

    def send(self, actions: Tensor, ids: np.ndarray | None = None) -> None:
        """Start a step. envpool runs it in the background, and can step only the given ids."""
        task, space = self.task, self.task.raw_action_space
        raw = task.centre + task.radius * finite(actions.cpu().numpy(), "action")
        raw = (raw.round() if task.rounds else raw).reshape(-1, *space.shape)
        raw = raw.clip(space.low, space.high) if isinstance(space, spaces.Box) else raw
        self.sent, self.ids = raw.astype(space.dtype), slice(None) if ids is None else ids
        if task.pooled:
            self.envs.send(self.sent, ids)

    def receive(self) -> dict[str, np.ndarray]:
        start = time.perf_counter()
        outcome = self.envs.recv() if self.task.pooled else self.envs.step(self.sent)
        self.seconds += time.perf_counter() - start
        obs, rewards, terminated, truncated, self.info = outcome
        self.observe(obs)
        real, self.ended[self.ids] = ~self.ended[self.ids], terminated | truncated
        self.returns[self.ids] += finite(rewards, "reward")
        self.lengths[self.ids] += real
        for i in (self.ended & (self.lengths > 0)).nonzero()[0]:
            self.scores.append((self.returns[i], self.lengths[i]))
            self.returns[i] = self.lengths[i] = 0
        return {"rewards": rewards, "terminated": terminated, "truncated": truncated, "real": real}


def probe_task(make_envs: Callable, args: Args, *action_kinds: str) -> Task:
    try:
        with contextlib.closing(make_envs(args, [0])) as envs:
            kind = type(envs.task.raw_action_space).__name__
    except (gym.error.Error, ImportError, TypeError) as error:
        raise RunError(f"cannot make {args.env_id} with {args.env_kwargs}: {error}") from error
    scripts = {"Box": "eapo_continuous.py", "Discrete": "eapo_discrete.py"}
    script = scripts.get(kind.replace("MultiD", "D"), "no script")
    require(kind in action_kinds, f"{args.env_id} has {kind} actions, which {script} takes")
    return envs.task


# ------------------------------ Storage and the fast path ---------------------------------

LIBC = ctypes.CDLL(None)


def set_up_torch(args: Args) -> None:
    cuda, cpu = args.job.device == "cuda", torch.cpu.get_capabilities()
    if args.job.cuda and not cuda and os.getenv("CUDA_VISIBLE_DEVICES") not in ("", "-1"):
        message = f"torch {torch.__version__} cannot use this GPU and its driver; add --no-cuda or"
        message += " install a build for the CUDA version that nvidia-smi shows"
        require("GPU 0" not in subprocess.getoutput("nvidia-smi -L"), message)
    multiprocessing.set_start_method("fork", force=True)  # workers keep our registry and signals
    torch.manual_seed(args.seed)
    torch.set_num_threads(1 if cuda else args.job.threads)
    # "high" is TF32. "medium" sends float32 products to oneDNN, which on AMD is twice as fast as
    # MKL. It rounds them only on a CPU with AMX, so that one must not get it.
    on_cpu = "medium" if cpu.get("avx512_bf16") and not cpu.get("amx_bf16") else "highest"
    torch.set_float32_matmul_precision("high" if cuda else on_cpu)
    torch.use_deterministic_algorithms(args.job.torch_deterministic, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not args.job.torch_deterministic
    if not cuda and hasattr(LIBC, "mallopt"):  # reuse large blocks, rather than map fresh pages
        LIBC.mallopt(-4, 0)  # M_MMAP_MAX
        LIBC.mallopt(-1, -1)  # M_TRIM_THRESHOLD


def require_memory(size: int, flags: str, args: Args) -> None:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = torch.cuda.mem_get_info()[0] if args.job.device == "cuda" else memory
    require(size < 0.9 * memory, f"{flags} needs {size / 1e9:,.1f} GB of {memory / 1e9:.1f} GB")


def check_rollout_size(task: Task, args: Any) -> None:
    size, parts = args.num_envs * args.num_steps, args.num_minibatches
    require(size % parts == 0, f"--num-minibatches {parts} does not divide {size} steps")
    require(size > parts, f"--num-minibatches {parts} leaves one sample in each")
    obs_bytes = math.prod(task.obs_shape) * (1 if task.frames else 4)
    require_memory(3 * size * obs_bytes, "--num-steps x --num-envs", args)


def stack_steps(steps: list[dict], count: int) -> dict[str, Tensor]:
    """Join each name's arrays, which come by step and then by pool, as [count, N, ...]."""
    joined = {}
    for name, first in steps[0].items():
        join: Any = torch.cat if isinstance(first, Tensor) else np.concatenate
        joined[name] = torch.as_tensor(join([s[name] for s in steps])).unflatten(0, (count, -1))
    return joined


def store(target: Any, values: dict[str, Any], args: Args) -> None:
    """Set attributes as tensors on the device: in place after the first time, for CUDA graphs."""
    for name, value in values.items():
        value = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
        if not isinstance(getattr(target, name, None), Tensor):
            setattr(target, name, value.new_empty(value.shape, device=args.job.device))
        getattr(target, name).copy_(value)


def make_adam(parameters: Any, rate: float, eps: float, args: Args) -> torch.optim.Adam:
    lr = torch.tensor(rate, device=args.job.device)  # a CUDA graph would freeze a float
    return torch.optim.Adam(parameters, lr, eps=eps, fused=True, capturable=args.job.graphs)


def set_learning_rate(optimizer: torch.optim.Optimizer, rate: float) -> None:
    optimizer.param_groups[0]["lr"].fill_(rate)


def compiled(function: Callable, args: Args) -> Callable:
    wanted = args.job.compile and args.job.device == "cuda"
    return torch.compile(function, dynamic=False) if wanted else function


def graphed(function: Callable, args: Args) -> Callable:
    """Run `function` eagerly three times, capture it as a CUDA graph, then replay that.

    Every call is a real step. A replay skips the Python: `function` must keep its shapes, read
    whatever changes from tensors that are written in place, and never call .item(). The next
    call overwrites the outputs. It also overwrites inputs from the host, which the GPU reads
    later, so a caller that passes one must wait for an output, as .cpu() does, between calls.
    """
    if not args.job.graphs:
        return function
    graph, stream, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count()
    fixed_inputs: list[Tensor] = []
    outputs = None

    def replay(*inputs: Tensor) -> Any:
        nonlocal outputs
        if (call := next(calls)) == 0:
            fixed_inputs.extend(x.clone() if x.is_cuda else x.pin_memory() for x in inputs)
        for fixed, x in zip(fixed_inputs, inputs, strict=True):
            fixed.copy_(x)
        if call < 3:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                warm_up_outputs = function(*fixed_inputs)
            torch.cuda.synchronize()
            return warm_up_outputs
        if call == 3:
            with torch.cuda.graph(graph, stream=stream):
                outputs = function(*fixed_inputs)
        graph.replay()
        return outputs

    return replay


def make_actor(policy: Callable, args: Args) -> Callable:
    """Takes observations on the host. Returns the policy's outputs and `obs`, on the device."""
    device = args.job.device

    @torch.no_grad()
    def act(obs: Tensor) -> dict[str, Tensor]:
        return policy(obs := obs.to(device, non_blocking=True)) | {"obs": obs}

    return graphed(act, args)


# --------------------------------- Metrics and evaluation ---------------------------------


def episode_metrics(pools: list[Envs]) -> dict[str, float]:
    """Covers the time since the last call."""
    scores, seconds = [s for pool in pools for s in pool.scores], sum(p.seconds for p in pools)
    metrics = {"time/simulator": seconds, "charts/episodes": len(scores)}
    if scores:
        metrics["charts/episodic_return"], metrics["charts/episodic_length"] = np.mean(scores, 0)
    for pool in pools:
        pool.scores, pool.seconds = [], 0.0
    return metrics


def mean_losses(names: Iterable[str], history: list[Tensor]) -> dict[str, float]:
    means = torch.stack(history).mean(0).tolist()
    return {f"losses/{name}": mean for name, mean in zip(names, means, strict=True)}


def critic_metrics(rollout: Any, popart: Any) -> dict[str, float]:
    """For each critic output: its PopArt statistics, the size of its advantage and its fit."""
    metrics: dict[str, Tensor] = {}
    targets, values = rollout.targets[rollout.real], rollout.values[rollout.real]
    for k, prefix in enumerate(["", "entropy_"][: len(popart.std)]):
        metrics |= {f"popart/{prefix}mean": popart.mean[k], f"popart/{prefix}std": popart.std[k]}
        if len(targets) > 1:
            metrics[f"charts/{prefix}advantage_std"] = spread = (targets - values)[:, k].std()
            if (variance := targets[:, k].var()) > 0:
                metrics[f"losses/{prefix}explained_variance"] = 1 - spread**2 / variance
    return {name: value.item() for name, value in metrics.items()}


class Evaluator:
    """Scores and films the policy, on environments and random numbers of its own."""

    def __init__(self, agent: Any, task: Task, args: Args, **suites: Callable) -> None:
        self.agent, self.task, self.args, self.suites = agent, task, args, suites
        self.policy = partial(agent.act, deterministic=args.job.deterministic)
        self.act, self.poll = make_actor(self.policy, args), lambda: None
        if args.job.capture_video:  # fail before training rather than after it
            try:
                self.film(0, length=1)
            except Exception as error:
                raise RunError(f"--capture-video cannot render this task: {error}") from error

    @contextlib.contextmanager
    def own_randomness(self, seed: int) -> Iterator[None]:
        gpus = [0] if self.args.job.device == "cuda" else []
        with torch.random.fork_rng(gpus), contextlib.ExitStack() as exits:
            exits.callback(random.setstate, random.getstate())
            exits.callback(np.random.set_state, np.random.get_state())
            torch.manual_seed(seed)
            yield

    def play(self, envs: Envs, slots: np.ndarray) -> dict[str, np.ndarray]:
        """Exactly one episode in each environment, so that short ones are not favoured.

        An episode's slot is its row in the policy's batch, which fixes the noise that it gets.
        """
        job, playing = self.args.job, np.ones(len(slots), bool)
        scores: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(len(slots)))
        obs = envs.obs[[0] * job.eval_episodes]
        obs[slots] = envs.obs
        for _ in range(job.eval_max_steps):
            self.poll()
            live = np.flatnonzero(playing | (not self.task.pooled))  # envpool can step a subset
            rows: Any = live if self.task.pooled and not job.graphs else np.arange(len(obs))
            step, ours, counted = self.act(obs[rows]), rows.searchsorted(slots[live]), playing[live]
            envs.send(step["env_actions"].cpu()[ours], live)
            scores["episodic_return"][live] += envs.receive()["rewards"] * counted
            scores["episodic_length"] += playing
            if not job.deterministic:
                log_probs = step["log_probs"].cpu().numpy()[ours]
                scores["trajectory_entropy"][live] -= log_probs * counted
            if (success := envs.info.get("is_success", envs.info.get("success"))) is not None:
                scores["success_rate"][live[counted]] = success[counted]  # the last step decides
            obs[slots[live]], playing = envs.obs, playing & ~envs.ended
            if not playing.any():
                return scores
        tqdm.write(f"--eval-max-steps cut {playing.sum()} episodes short", sys.stderr)
        return scores

    def score(self, step: int) -> dict[str, float]:
        """A gymnasium task plays its episodes --num-envs at a time."""
        count = self.args.job.eval_episodes
        scores: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(count))
        torch_seed, *seeds = draw_seeds(self.args.seed, "eval", step, 1 + count)
        width = count if self.task.pooled else min(count, self.args.num_envs)
        with self.own_randomness(torch_seed):
            for suite, make_envs in self.suites.items():
                with contextlib.closing(make_envs(self.args, seeds[:width])) as envs:
                    for first in range(0, count, width):
                        slots = np.arange(first, first + width) % count
                        if first:
                            torch.manual_seed(torch_seed)
                            envs.reset([seeds[slot] for slot in slots])
                        for name, values in self.play(envs, slots).items():
                            scores[f"{suite}/{name}"][slots] = values
        if hasattr(LIBC, "malloc_trim"):  # or malloc keeps the closed environments' pages
            LIBC.malloc_trim(0)
        return {name: values.mean().item() for name, values in scores.items()}

    @torch.no_grad()
    def film(self, step: int, length: int = 1000) -> list[Image.Image]:
        torch_seed, *seeds = draw_seeds(self.args.seed, "video", step, 2)
        make_env = partial(self.suites["eval"], self.args, seeds, render_mode="rgb_array")
        with self.own_randomness(torch_seed), contextlib.closing(make_env()) as envs:
            if "envpool.mujoco" in str(type(envs.envs).__mro__) and sys.platform == "linux":
                install = "sudo apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri"
                require(hasattr(LIBC, "eglGetDisplay"), f"it needs EGL: {install}")
            frames: list[Image.Image] = []
            while len(frames) < length and not envs.ended[0]:
                self.poll()
                frames.append(ImageOps.contain(Image.fromarray(envs.envs.render()[0]), (256, 256)))
                envs.send(self.policy(envs.obs.to(self.args.job.device))["env_actions"])
                envs.receive()
        return frames

    def save_video(self, folder: Path, step: int) -> Path:
        (first, *rest), path = self.film(step), folder / "videos" / f"step-{step}.gif"
        path.parent.mkdir(exist_ok=True)
        first.save(path, save_all=True, append_images=rest, duration=40, loop=0)
        tqdm.write(f"video: {path}", sys.stderr)
        return path


def evaluate_saved_run(evaluator: Evaluator, args: Args) -> dict[str, float]:
    path, levels = args.job.run_dir or "", {"num_levels", "distribution_mode"}
    refuse_changes(path, args, allowed={"seed", "env_id", "env_kwargs", *levels})
    step = load_checkpoint(path, {"agent": evaluator.agent})["global_step"]
    print(json.dumps(scores := {"global_step": step} | evaluator.score(step)), flush=True)
    if args.job.capture_video:
        evaluator.save_video(locate(path)[0], step)
    return scores


# ------------------------------------- The run folder -------------------------------------


def digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()[:12]


SOURCE = Path(__file__).read_bytes()
METHOD = digest(SOURCE.partition(b"\n# ==================")[0])


def locate(path: str | Path) -> tuple[Path, Path]:
    """The run folder and the checkpoint, given a folder or a kept checkpoint."""
    if (path := Path(path)).is_file():
        return path.absolute().parent.parent, path
    return path, path / "checkpoint.pt"


def read_config(path: str | Path) -> dict[str, Any]:
    try:
        config = json.loads((locate(path)[0] / "config.json").read_text())
        require(config["format_version"] <= 2, f"{path} needs a newer script")
        if config["format_version"] == 1:  # it saved what the machine had, not what was asked for
            config["args"] |= dict.fromkeys(["cuda", "compile", "cudagraphs", "bf16"], True)
            config["args"] |= {"num_threads": None, "init_from": None, "scale_actions": False}
            config["args"].setdefault("env_kwargs", {})
            config |= {"script_copy": config["script"], "added_flags": {}}
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise RunError(f"{path} has no readable run config.json: {error}") from error
    return config


def refuse_changes(path: str | Path, args: Args, allowed: set[str]) -> None:
    config, settings = read_config(path), get_settings(args)
    foreign = sorted(config["settings"] - settings.keys())
    require(not foreign, f"{path} was written by {config['script']}, with flags {foreign}")
    changes = [
        f"--{name.replace('_', '-')} was {config['args'][name]}, now {value}"
        for name, value in settings.items()
        if value != config["args"].get(name, value) and name not in allowed
    ]
    require(not changes, f"{path} holds a run with other settings: {'; '.join(changes)}")


def write_atomically(path: Path, content: bytes | dict) -> None:
    path.parent.mkdir(exist_ok=True)
    try:
        with (unfinished := path.with_name(path.name + ".partial")).open("wb") as file:
            file.write(content) if isinstance(content, bytes) else torch.save(content, file)
            file.flush()
            os.fsync(file.fileno())
    except (OSError, RuntimeError) as error:  # torch wraps an OSError in a RuntimeError
        unfinished.unlink(missing_ok=True)
        cause = error if isinstance(error, OSError) else error.__context__
        raise RunError(f"cannot write {path}: {cause}") from error
    unfinished.replace(path)


def read_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            require(archive.testzip() is None, "a checksum fails")
        return torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:
        raise RunError(f"{path} is missing or damaged: {error}") from error


def load_checkpoint(path: str | Path, parts: dict[str, Any], bounds: bool = True) -> dict[str, Any]:
    """Load each part in place, with or without the action bounds. Returns the run's progress."""
    config, (folder, file) = read_config(path), locate(path)
    if config["sources"][-1] != METHOD:
        own_copy = folder / config["script_copy"]
        print(f"note: this script differs from the run's own copy, {own_copy}", file=sys.stderr)
    saved, own = read_checkpoint(file), parts["agent"].state_dict()
    for name in {*own, *saved["agent"]}:
        if name.endswith((".centre", ".radius")) and not bounds:
            saved["agent"].pop(name, None)
        if name in own and name.endswith((".centre", ".radius", "obs_range")):  # not in format 1
            saved["agent"].setdefault(name, own[name])
    for name, part in parts.items():
        groups = getattr(part, "param_groups", [])
        try:
            part.load_state_dict(saved[name])
        except (RuntimeError, ValueError, KeyError) as error:
            raise RunError(f"{file} does not fit this script and task: {error}") from error
        for ours, loaded in zip(groups, getattr(part, "param_groups", []), strict=True):
            rate = ours["lr"].fill_(loaded["lr"]) if torch.is_tensor(ours["lr"]) else loaded["lr"]
            loaded |= {"lr": rate} | {k: ours[k] for k in ("fused", "capturable") if k in ours}
    return saved["progress"]


def describe_run(args: Args) -> dict[str, Any]:
    libraries = ["torch", "envpool", "gymnasium", "numpy"]
    return {
        "format_version": 2,
        "script": Path(__file__).name,
        "sources": [METHOD],
        "totals": [args.total_timesteps],
        "added_flags": {},
        "run_id": os.urandom(6).hex(),
        "args": get_flags(args),
        "settings": list(get_settings(args)),
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "hardware": {
            "gpu": torch.cuda.get_device_name() if args.job.device == "cuda" else None,
            "cpu": torch.cpu.get_capabilities()["cpu_name"],
            "cores": os.cpu_count(),
            "threads": args.job.threads,
            "bf16": args.job.autocast.args[2],  # type: ignore[attr-defined]
            "python": sys.version.split()[0],
        },
        "finished": False,
    }


class Tracker:
    """Copies the rows of metrics.jsonl to wandb."""

    def __init__(self, rows: Any, script: Path, run_id: str, args: Args) -> None:
        import wandb  # here, so that a run without --track does not wait for it

        self.rows, self.wandb = rows, wandb
        name, setting = f"{args.env_id}__{args.exp_name}", get_settings(args) | {"seed": METHOD}
        try:
            self.run = wandb.init(
                project=args.job.wandb_project_name,
                entity=args.job.wandb_entity,
                id=run_id,
                resume="allow",
                name=f"{name}__{args.seed}",
                group=f"{name[:100]}_{digest(json.dumps(setting, sort_keys=True).encode())}",
                config=get_flags(args),
                dir=script.parent,
            )
        except wandb.Error as error:
            raise RunError(f"--track: {error} (WANDB_MODE=offline needs no login)") from error
        self.run.define_metric("*", step_metric="global_step")
        self.run.log_code(str(script.parent), "source", script.samefile)
        self.run.log({}, commit=False)  # until the first `log`, a resumed run's step reads 0
        list(itertools.islice(rows, None if self.run.offline else self.run.step))  # it has these

    def catch_up(self) -> None:
        with contextlib.suppress(ConnectionError):  # Slurm's SIGTERM ends wandb's process too
            for line in self.rows:
                self.run.log(json.loads(line))

    def close(self, error_type: type | None, *_: object) -> None:
        try:
            self.run.finish(exit_code=1 if error_type else 0)
        except Exception as error:
            tqdm.write(f"lost wandb ({error!r}); a resume sends what it lacks", sys.stderr)
            with contextlib.suppress(ConnectionError):
                self.wandb.teardown()


class Log:
    """Writes the rows of metrics.jsonl and shows the progress."""

    def __init__(self, file: Any, step: int, elapsed: float, args: Args) -> None:
        self.file, self.step, self.elapsed, self.args = file, step, elapsed, args
        style: dict[str, Any] = {"unit": "step", "unit_scale": True, "initial": step}
        self.bar = tqdm(total=args.total_timesteps, smoothing=0, disable=None, **style)
        self.plain_line = partial(tqdm.format_meter, total=args.total_timesteps, ncols=0, **style)
        self.began = self.logged_at = time.perf_counter()
        self.status = ""

    def log(self, metrics: dict[str, float], steps: int = 0) -> None:
        """Write one row. `steps` is how many environment steps it covers."""
        for name, value in metrics.items():
            finite(np.array(value), name)
        seconds = time.perf_counter() - self.logged_at
        self.logged_at += seconds
        self.step, self.elapsed = self.step + steps, self.elapsed + seconds
        row = {"global_step": self.step, "time/elapsed": self.elapsed} | metrics
        row |= {"charts/SPS": steps / seconds} if steps else {}
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        row["charts/memory_gb"] = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
        if self.args.job.device == "cuda":
            row["charts/gpu_memory_gb"] = torch.cuda.max_memory_reserved() / 1e9
        self.file.write(json.dumps(row).encode() + b"\n")
        self.file.flush()
        if "charts/episodic_return" in row:
            self.status = f"return {row['charts/episodic_return']:,.5g}"
            self.bar.set_postfix_str(self.status, refresh=False)
        self.bar.update(min(steps, self.args.total_timesteps - self.step + steps))
        if scores := [f"{k} {x:,.5g}" for k, x in metrics.items() if k.startswith("eval")]:
            tqdm.write(f"step {self.step:,}: {', '.join(scores)}", sys.stderr)

    def final_scores(self) -> dict[str, float]:
        rows = map(json.loads, Path(self.file.name).read_bytes().splitlines())
        last = {k: x for row in rows if row["global_step"] == self.step for k, x in row.items()}
        return {name: x for name, x in last.items() if name.startswith(("global_step", "eval"))}


def resume(file: Any, config: dict, parts: dict, args: Args) -> dict[str, Any]:
    """Load the parts, drop the rows that came after them and extend `config` by its history."""
    saved, total = read_config(folder := Path(file.name).parent), args.total_timesteps
    step = (progress := load_checkpoint(folder, parts))["global_step"]
    reached = 0 if saved["finished"] else min(step, saved["args"]["total_timesteps"])
    require(total >= reached, f"the run is already past --total-timesteps {total}")
    require(file.tell() >= progress["metrics_bytes"], f"{file.name} lost rows")
    file.truncate(progress["metrics_bytes"])
    added = {name: step for name in config["settings"] if name not in saved["args"]}
    config |= {"run_id": saved["run_id"], "added_flags": saved["added_flags"] | added}
    config["finished"] = saved["finished"] and total <= step
    for history in "sources", "totals":
        config[history] = [x for x, _ in itertools.groupby(saved[history] + config[history])]
    return progress


class Run(Log):
    """Stops, evaluates and checkpoints a run as these fall due.

    The checkpoint is the point of truth. A resume drops the rows that came after it, and wandb
    gets a row only once a checkpoint covers it, so none is lost or doubled.
    """

    def __init__(self, file: Any, evaluator: Evaluator, parts: dict, args: Args) -> None:
        self.evaluator, self.parts, self.exits = evaluator, parts, contextlib.ExitStack()
        self.folder, self.config, self.signal = Path(file.name).parent, describe_run(args), 0
        self.tracker: Tracker | None = None
        progress: dict[str, Any] = {"global_step": 0, "evaluated_step": 0, "elapsed": 0.0}
        if file.tell() or (self.folder / "checkpoint.pt").exists():
            progress = resume(file, self.config, parts, args)
        step, self.evaluated_step = progress["global_step"], progress["evaluated_step"]
        state = "finished at" if self.config["finished"] else "from"
        print(f"{self.folder}: {state} step {step:,} on {args.job.device}", file=sys.stderr)
        super().__init__(file, step, progress["elapsed"], args)

    def start(self) -> None:
        script = self.folder / self.config["script"]
        if script.exists() and script.read_bytes() != SOURCE:
            script = script.with_stem(f"{script.stem}_from_step_{self.step}")
        self.write_config(script_copy=script.name)
        write_atomically(script, SOURCE)
        if self.args.job.track:
            rows = self.exits.enter_context(Path(self.file.name).open("rb"))  # noqa: SIM115
            self.tracker = Tracker(rows, script, self.config["run_id"], self.args)
            self.exits.push(self.tracker.close)
        for signum in signal.SIGINT, signal.SIGTERM:
            with contextlib.suppress(ValueError):  # only the main thread gets signals
                self.exits.callback(signal.signal, signum, signal.signal(signum, self.on_signal))
        self.evaluator.poll = self.stop_if_signalled
        torch.manual_seed(draw_seeds(self.args.seed, "torch", self.step, 1)[0])
        self.save()

    def start_envs(self, make_envs: Callable, overlap: bool = True) -> list[Envs]:
        """The training environments. With a GPU, many of envpool's run faster as two pools."""
        seeds = draw_seeds(self.args.seed, "train", self.step, count := self.args.num_envs)
        overlap &= self.args.job.device == "cuda" and self.evaluator.task.pooled
        halves = overlap and count >= 32 and count % 2 == 0
        groups = [seeds[: count // 2], seeds[count // 2 :]] if halves else [seeds]
        pools = (contextlib.closing(make_envs(self.args, group)) for group in groups)
        return [self.exits.enter_context(pool) for pool in pools]

    def write_config(self, **changes: Any) -> None:
        self.config |= changes
        write_atomically(self.folder / "config.json", json.dumps(self.config, indent=1).encode())

    def on_signal(self, signum: int, frame: object) -> None:
        self.signal = signum
        if not multiprocessing.parent_process():  # the workers of --async-envs inherit this
            os.write(2, b"\nsaving at the end of this iteration (Ctrl-\\ quits at once)\n")

    def stop_if_signalled(self) -> None:
        if self.signal:
            self.save()
            folder = shlex.quote(str(self.folder))
            tqdm.write(f"stopped; to resume, run it again with --run-dir {folder}", sys.stderr)
            raise SystemExit(128 + self.signal)

    def keep_training(self) -> bool:
        if self.config["finished"]:
            return False
        self.stop_if_signalled()
        total, evals = self.args.total_timesteps, self.args.job.num_evals
        if min(self.step, total) * evals // total > self.evaluated_step * evals // total:
            self.save(keep=self.args.job.keep_checkpoints)
            self.log(self.evaluator.score(self.step))
            self.evaluated_step = self.step
        if time.perf_counter() - self.saved_at >= self.args.job.checkpoint_seconds:
            self.save()
            if self.bar.disable:
                line = self.plain_line(n=self.step, elapsed=self.saved_at - self.began)
                print(line, self.status, file=sys.stderr)
        return self.step < total

    def save(self, keep: bool = False) -> None:
        state = {name: part.state_dict() for name, part in self.parts.items()}
        for name, x in state["agent"].items():
            finite(x.cpu().double().numpy(), name)
        os.fsync(self.file.fileno())
        progress = {"global_step": self.step, "evaluated_step": self.evaluated_step}
        progress |= {"elapsed": self.elapsed, "metrics_bytes": self.file.seek(0, os.SEEK_END)}
        network = type(self.evaluator.agent).__name__
        policy = {"agent": state["agent"], "progress": progress, "network": network}
        policy["task"] = pickle.dumps(vars(self.evaluator.task))
        write_atomically(self.folder / "checkpoint.pt", state | policy)
        if keep:
            write_atomically(self.folder / "checkpoints" / f"step-{self.step}.pt", policy)
        self.saved_at = time.perf_counter()
        if self.tracker:
            self.tracker.catch_up()

    def finish(self) -> None:
        self.save()
        if self.args.job.capture_video:
            video = str(self.evaluator.save_video(self.folder, self.step))
            if self.tracker:
                self.tracker.run.log(
                    {"video": self.tracker.wandb.Video(video, format="gif")}, commit=False
                )
            self.log({})  # the row that carries the video
            self.save()
        self.write_config(finished=True)


def make_run_folder(args: Args) -> Path:
    if args.job.run_dir:
        Path(args.job.run_dir).mkdir(parents=True, exist_ok=True)
        return Path(args.job.run_dir)
    name = re.sub(r"[^\w.=+-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    for stamp in itertools.count(int(time.time())):
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder := Path("runs", f"{name}__{stamp}"))
            break
    return folder


@contextlib.contextmanager
def open_run(args: Args, evaluator: Evaluator, **parts: Any) -> Iterator[Run]:
    """Start or resume a run that checkpoints `parts`, and hold its folder's lock."""
    if args.job.run_dir and Path(args.job.run_dir, "config.json").exists():
        refuse_changes(args.job.run_dir, args, allowed=set())
    if args.init_from and not (args.job.run_dir and locate(args.job.run_dir)[1].exists()):
        load_checkpoint(args.init_from, {"agent": evaluator.agent}, bounds=False)
    try:
        args.job.run_dir = str(folder := make_run_folder(args))
        file = (folder / "metrics.jsonl").open("a+b")
    except OSError as error:
        raise RunError(f"cannot write the run folder: {error}") from error
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some cluster file systems have no locks
            require(error.errno != errno.EWOULDBLOCK, f"{folder} is in use by another process")
        run = Run(file, evaluator, parts, args)
        with run.exits, run.bar:
            try:
                if unfinished := not run.config["finished"]:
                    run.start()
                yield run
                if unfinished:
                    run.finish()
            except FloatingPointError as error:
                raise RunError(
                    f"{error} after step {run.step:,}; the checkpoint is kept"
                ) from error


def cli() -> None:
    try:
        main()
    except (RunError, FloatingPointError, OSError) as error:
        if isinstance(error, OSError) and error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        raise SystemExit(f"error: {' '.join(str(error).split())}") from error


if __name__ == "__main__":
    cli()
