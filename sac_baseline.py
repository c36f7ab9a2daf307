"""Soft Actor-Critic (arXiv 1812.05905), the off-policy maximum-entropy baseline.

Two soft Q-functions learn from a replay buffer, against slowly moving copies of themselves. A
tanh-squashed Gaussian policy maximises min(Q1, Q2) - alpha * log pi, and the temperature alpha
is tuned towards a target entropy. The defaults are CleanRL's.

    python sac_baseline.py --env-id HalfCheetah-v4
"""

import contextlib
import copy
import ctypes
import dataclasses
import difflib
import fcntl
import hashlib
import importlib.metadata
import itertools
import json
import math
import os
import platform
import re
import resource
import shlex
import signal
import sys
import time
import uuid
import zipfile
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any, BinaryIO, NamedTuple

# Both must come before the imports below.
os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle torch threads give way to the simulator
with contextlib.suppress(OSError):
    ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)  # lets MuJoCo render

import envpool
import gymnasium as gym
import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image, ImageOps
from torch import Tensor, nn
from tqdm import tqdm

# ---------------------------------------- Settings ----------------------------------------


def number(kind: type, allowed: str, accepts: Callable[[float], bool]) -> Any:
    """A flag type that reads 1e7 and 10_000_000, and refuses what `accepts` does not."""

    def parse(words: list[str]) -> Any:
        value = float(words[0].replace(",", "_") if kind is int else words[0])
        if not (math.isfinite(value) and kind(value) == value and accepts(value)):
            raise ValueError(f"{words[0]} is not {allowed}")
        return kind(value)

    return tyro.constructors.PrimitiveConstructorSpec(
        1, kind.__name__.upper(), parse, lambda x: isinstance(x, int | float), lambda x: [str(x)]
    )


Count = Annotated[int, number(int, "a whole number above 0", lambda x: x > 0)]
Whole = Annotated[int, number(int, "a whole number, 0 or more", lambda x: x >= 0)]
Positive = Annotated[float, number(float, "above 0", lambda x: x > 0)]
NonNegative = Annotated[float, number(float, "0 or more", lambda x: x >= 0)]
Fraction = Annotated[float, number(float, "between 0 and 1", lambda x: 0 <= x <= 1)]
CORES = len(os.sched_getaffinity(0))


@dataclasses.dataclass
class Args:
    env_id: str = "HalfCheetah-v4"
    """an envpool or gymnasium id; my_module:MyEnv-v0 imports my_module first"""
    seed: Whole = 1
    """seeds the weights, the sampling and every environment"""
    exp_name: str = Path(__file__).stem
    """names this method in run folders, wandb and reports"""
    total_timesteps: Count = 1_000_000
    """environment steps to train for, summed over the environments"""

    # SAC
    alpha: Annotated[Positive, tyro.conf.arg(aliases=["--tau"])] = 0.2
    """the temperature, or its first value with --autotune"""
    autotune: bool = True
    """tune the temperature towards an entropy of -1 per action dimension, on bounds of +-1"""
    gamma: Fraction = 0.99
    """the discount"""
    polyak: Fraction = 0.005
    """how far each target update moves the target networks (CleanRL's --tau)"""
    num_envs: Count = 1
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
    actor_width: Count = 256
    """units in each of the policy's two hidden layers"""
    critic_width: Count = 256
    """units in each of a critic's two hidden layers"""

    # The run. These flags and --total-timesteps may change when it resumes.
    run_dir: str | None = None
    """the run's folder, resumed if it exists; by default a new one under runs/"""
    evaluate: bool = False
    """score the checkpoint in --run-dir instead of training"""
    num_evals: Whole = 10
    """evenly spaced evaluations, the last at the end"""
    eval_episodes: Count = 20
    """episodes in each evaluation"""
    eval_max_steps: Count = 10_000
    """an evaluation episode that has not ended by itself is cut here"""
    capture_video: bool = False
    """record one episode of the final policy"""
    checkpoint_seconds: NonNegative = 120.0
    """time between checkpoints, which is also when wandb gets its rows"""
    track: bool = False
    """log to wandb as well as to the run's folder"""
    wandb_project_name: str = "eapo"
    """the wandb project"""
    wandb_entity: str | None = None
    """the wandb team or user"""
    cuda: bool = True
    """use the GPU if there is one"""
    compile: bool = True
    """on CUDA, run the policy and the loss through torch.compile"""
    cudagraphs: bool = True
    """on CUDA, replay acting and updating as CUDA graphs"""
    bf16: bool = True
    """run the critics' hidden layers in bfloat16, if the GPU or CPU has it"""
    torch_deterministic: bool = True
    """use deterministic kernels, so that a seed fixes the weights"""
    num_threads: Count = CORES
    """CPU threads; by default the cores that this process may use"""

    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on the task: none."""
        return {}

    def resolve(self) -> None:
        self.env_id = continuous_id(self.env_id)
        require(self.buffer_size >= self.num_envs, "--buffer-size is smaller than --num-envs")


RUN_FLAGS = {  # every other flag is a setting: it defines the experiment
    *("total_timesteps", "run_dir", "evaluate", "num_evals", "eval_episodes", "eval_max_steps"),
    *("capture_video", "checkpoint_seconds", "track", "wandb_project_name", "wandb_entity"),
    *("cuda", "compile", "cudagraphs", "bf16", "torch_deterministic", "num_threads"),
}


def parse_args(argv: list[str] | None = None) -> Args:
    """Parse twice: the first pass finds the task and preset, which set the second's defaults."""
    typed = tyro.cli(Args, args=argv, description=__doc__)
    if typed.evaluate:
        require(typed.run_dir, "--evaluate needs --run-dir")
        saved, usual = read_config(Path(typed.run_dir or ""))["args"], as_json(Args())
        kept = usual.keys() - RUN_FLAGS | {"eval_episodes", "eval_max_steps"}
        defaults = {name: saved[name] for name in kept & saved.keys() if saved[name] != usual[name]}
    else:
        defaults = typed.defaults()
    args = tyro.cli(Args, args=argv, default=Args(**defaults))
    args.cuda &= torch.cuda.is_available()
    args.compile &= args.cuda
    args.cudagraphs &= args.cuda
    if args.cuda:
        args.bf16 &= torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        args.bf16 &= torch.cpu.get_capabilities().get("avx512_bf16", False)
    args.resolve()
    return args


def require(condition: object, message: str) -> None:
    if not condition:
        raise SystemExit(f"error: {message}")


# -------------------------------------- Environments --------------------------------------

EnvFactory = Callable[..., Any]  # (seeds, render_mode=None) -> one environment per seed
STREAMS = ["torch", "train", "eval", "video"]


def draw_seeds(seed: int, stream: str, step: int, count: int) -> list[int]:
    """Unrelated int32 seeds for each run, purpose and resume. `seed + i` would overlap."""
    sequence = np.random.SeedSequence([seed, STREAMS.index(stream), step])
    return (sequence.generate_state(count) >> 1).tolist()


def continuous_id(env_id: str) -> str:
    """The registered spelling of an id."""
    if ":" in env_id or env_id in gym.registry:
        return env_id
    known = {name.lower(): name for name in [*gym.registry, *envpool.list_all_envs()]}
    if env_id.lower() not in known:
        near = [known[name] for name in difflib.get_close_matches(env_id.lower(), known, n=5)]
        require(False, f"unknown --env-id {env_id}. Nearest ids: {', '.join(near) or 'none'}")
    return known[env_id.lower()]


def make_continuous_envs(args: Args, seeds: list[int], render_mode: str | None = None) -> Any:
    envs: Any
    options: dict[str, Any] = {"render_mode": render_mode} if render_mode else {}
    try:
        if args.env_id in envpool.list_all_envs():
            options |= {"env_seed": seeds, "num_threads": min(args.num_threads, len(seeds))}
            envs = envpool.make_gymnasium(args.env_id, num_envs=len(seeds), **options)
        else:
            if os.getcwd() not in sys.path:  # where my_module is likely to be
                sys.path.append(os.getcwd())
            envs = gym.make_vec(args.env_id, len(seeds), "sync", **options)
            envs.reset(seed=seeds)
    except (gym.error.Error, ImportError) as error:
        raise SystemExit(f"error: cannot make {args.env_id}: {error}") from error
    spaces = {"actions": envs.single_action_space, "observations": envs.single_observation_space}
    for role, space in spaces.items():
        require(
            isinstance(space, gym.spaces.Box) and len(space.shape) == 1,
            f"{args.env_id} has {type(space).__name__} {role} of shape {space.shape}. "
            "This script needs flat continuous vectors, not discrete values, images or dicts",
        )
    return envs


def clip_actions(actions: np.ndarray, space: gym.Space) -> np.ndarray:
    """What the environment gets. The loss keeps the unclipped action."""
    if isinstance(space, gym.spaces.Box):
        return actions.astype(space.dtype).clip(space.low, space.high)
    return actions


class Episodes:
    """Steps one pool of environments and keeps the score of each episode.

    An episode's last step returns its final observation. The step after it is a filler: it
    ignores the action, pays nothing and returns the next episode's first observation.
    """

    def __init__(self, envs: Any) -> None:
        self.envs, self.space = envs, envs.single_action_space
        self.obs = envs.reset()[0]
        self.ended = np.zeros(len(self.obs), bool)  # the next step of these is a filler
        self.steps: list[tuple[np.ndarray, ...]] = []  # what `receive` returned, until scored
        self.carried = np.zeros((len(self.obs), 2))  # the return and length of open episodes
        self.seconds = 0.0

    def send(self, actions: np.ndarray) -> None:
        """Start a step. envpool runs it in the background; gymnasium waits for `receive`."""
        actions, start = clip_actions(actions, self.space), time.perf_counter()
        if hasattr(self.envs, "send"):
            self.envs.send(actions)
            self.finish_step = self.envs.recv
        else:
            self.finish_step = partial(self.envs.step, actions)
        self.seconds += time.perf_counter() - start

    def receive(self) -> tuple[np.ndarray, ...]:
        """Finish the step: its reward, terminated, truncated and real (not a filler), each [N]."""
        start = time.perf_counter()
        self.obs, reward, terminated, truncated, _ = self.finish_step()
        self.seconds += time.perf_counter() - start
        real, self.ended = ~self.ended, terminated | truncated
        self.steps.append((reward, terminated, truncated, real))
        return self.steps[-1]

    def score(self) -> list[np.ndarray]:
        """The return and length of each episode that has ended since the last call."""
        rewards, terminated, truncated, real = map(np.array, zip(*self.steps, strict=True))
        if not np.isfinite(rewards).all():
            raise FloatingPointError("the environment returned a non-finite reward")
        totals, scores = np.stack([rewards, real], axis=-1).cumsum(0, dtype=float), []
        for t, i in np.argwhere(terminated | truncated):
            scores.append(self.carried[i] + totals[t, i])
            self.carried[i] = -totals[t, i]
        self.carried += totals[-1]
        self.steps, self.seconds = [], 0.0
        return scores


def episode_metrics(*pools: Episodes) -> dict[str, float]:
    """Covers the time since the last call."""
    metrics = {"time/simulator": sum(pool.seconds for pool in pools)}
    if scores := [score for pool in pools for score in pool.score()]:
        metrics["charts/episodic_return"], metrics["charts/episodic_length"] = np.mean(scores, 0)
    return metrics | {"charts/episodes": len(scores)}


# ---------------------------------------- Networks ----------------------------------------
# Shapes: N environments, B samples, O observation dimensions, A action dimensions.


class Squash(nn.Module):
    """Maps the real line onto the action bounds with tanh."""

    def __init__(self, space: gym.spaces.Box) -> None:
        super().__init__()
        low, high = torch.tensor(np.stack([space.low, space.high]), dtype=torch.float32)
        require((high - low).log().isfinite().all(), f"tanh needs finite bounds, not {space}")
        self.centre = nn.Buffer((high + low) / 2)
        self.radius = nn.Buffer((high - low) / 2)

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

    def forward(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action [B, A] and its exact log-density [B]."""
        mean, raw_sigma = self.net(obs).chunk(2, dim=-1)
        log_sigma = -1.5 + 3.5 * raw_sigma.tanh()  # from -5 to 2
        noise = torch.randn_like(mean)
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

    def __init__(self, obs_size: int, space: gym.spaces.Box, width: int, bf16: bool) -> None:
        super().__init__()
        self.bounds, self.bf16 = Squash(space), bf16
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
        with torch.autocast(x.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            x = x.expand(2, -1, -1)
            for layer in hidden_layers:
                x = layer(x)
        return head(x.float()).squeeze(-1)


class SacAgent(nn.Module):
    def __init__(self, envs: Any, args: Args) -> None:
        super().__init__()
        (obs_size,), space = envs.single_observation_space.shape, envs.single_action_space
        self.actor = SquashedGaussian(obs_size, space, args.actor_width)
        self.q = TwinQ(obs_size, space, args.critic_width, args.bf16)
        self.target_q = copy.deepcopy(self.q).requires_grad_(False)
        self.log_alpha = nn.Parameter(torch.tensor(math.log(args.alpha)))
        self.target_entropy = (self.actor.squash.radius.log() - 1).sum().item()

    def act(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The action for the environment [B, A], and log pi [B]."""
        return self.actor(obs)


# ------------------------------------- Replay buffer --------------------------------------


class Transitions(NamedTuple):
    obs: Tensor  # [B, O]
    actions: Tensor  # [B, A]
    rewards: Tensor  # [B]
    next_obs: Tensor  # [B, O]
    terminated: Tensor  # [B], 0 on a time-out


class ReplayBuffer:
    """A ring on the device with one row per transition, so that adding or sampling is one copy."""

    def __init__(self, envs: Any, args: Args) -> None:
        (obs_size,) = envs.single_observation_space.shape
        self.widths = [obs_size, envs.single_action_space.shape[0], 1, obs_size, 1]
        row = torch.zeros(1, sum(self.widths), device=get_device(args))
        (self.rows,) = allocate([row], (args.buffer_size,), "--buffer-size")
        self.added = 0
        self.size = torch.tensor(0, device=row.device)  # a tensor: a CUDA graph would freeze an int

    def add(self, *fields: np.ndarray, real: np.ndarray) -> None:
        """Append the real steps. The fields are those of Transitions, each [N, ...]."""
        new = as_tensor(np.column_stack(fields)[real])
        start = self.added % len(self.rows)
        before_wrap = min(len(new), len(self.rows) - start)
        self.rows[start : start + before_wrap] = new[:before_wrap]
        if before_wrap < len(new):
            self.rows[: len(new) - before_wrap] = new[before_wrap:]
        self.added += len(new)
        self.size.fill_(min(self.added, len(self.rows)))

    def sample(self, count: int) -> Transitions:
        indices = torch.randint(2**62, (count,), device=self.rows.device) % self.size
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


# ---------------------------------- Acting and updating -----------------------------------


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


def collect_step(episodes: Episodes, act: Callable, buffer: ReplayBuffer, args: Args) -> None:
    """Step each environment once and keep the real transitions."""
    obs, space = episodes.obs, episodes.space
    if buffer.added < args.learning_starts:
        actions = space.low + (space.high - space.low) * torch.rand(len(obs), *space.shape).numpy()
    else:
        actions = act(as_tensor(obs))[1].cpu().numpy()
    episodes.send(actions)
    rewards, terminated, _, real = episodes.receive()
    buffer.add(obs, actions, rewards, episodes.obs, terminated, real=real)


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
        if args.cuda:  # acting would wait anyway; this books the wait as update time
            torch.cuda.synchronize()
    losses = {f"losses/{name}": term.item() for name, term in terms.items()}
    return losses | {"time/rollout": rollout_seconds}


# --------------------------------------- Evaluation ---------------------------------------


def play_episodes(act: Callable, envs: Any, args: Args, poll: Callable) -> dict[str, float]:
    """Score exactly one episode in each environment, so that short ones are not favoured."""
    obs, space = envs.reset()[0].copy(), envs.single_action_space
    everyone, playing = np.arange(len(obs)), np.ones(len(obs), bool)
    actions = np.zeros((len(obs), *space.shape), space.dtype)
    log_probs, returns, lengths, entropies = np.zeros((4, len(obs)))
    pooled = hasattr(envs, "send")  # envpool, which can step a subset
    for _ in range(args.eval_max_steps):
        poll()
        live = everyone[playing] if pooled else everyone
        rows = everyone if args.cudagraphs else live  # a graph has one batch size
        _, action, log_prob, *_ = act(as_tensor(obs[rows]))
        actions[rows], log_probs[rows] = action.cpu().numpy(), log_prob.cpu().numpy()
        step = partial(envs.step, env_id=live) if pooled else envs.step
        obs[live], reward, terminated, truncated, _ = step(clip_actions(actions[live], space))
        returns[live] += reward * playing[live]
        lengths += playing
        entropies -= log_probs * playing
        playing[live] &= ~(terminated | truncated)
        if not playing.any():
            break
    else:
        tqdm.write(f"--eval-max-steps cut {playing.sum()} episodes short", file=sys.stderr)
    return {
        "episodic_return": returns.mean(),
        "episodic_length": lengths.mean(),
        "trajectory_entropy": entropies.mean(),
    }


def check_renderer(make_envs: EnvFactory) -> None:
    """Fail before training rather than after it."""
    try:
        envs = make_envs([0], "rgb_array")
        mujoco = any("mujoco" in base.__module__ for base in type(envs).__mro__)
        require(
            not mujoco or hasattr(ctypes.CDLL(None), "eglGetDisplay"),
            "video needs EGL: sudo apt-get install libegl1 libegl-mesa0 libgl1-mesa-dri",
        )
        envs.reset()
        Image.fromarray(envs.render()[0])
    except Exception as error:
        raise SystemExit(f"error: --capture-video cannot render this task: {error}") from error


class Evaluator:
    """Scores and films the stochastic policy, on environments and random numbers of its own."""

    def __init__(self, agent: Any, suites: dict[str, EnvFactory], args: Args) -> None:
        self.agent, self.suites, self.args = agent, suites, args
        self.act = make_actor(agent.act, args)
        if args.capture_video:
            check_renderer(suites["eval"])

    @contextlib.contextmanager
    def own_randomness(self, stream: str, step: int, count: int) -> Iterator[list[int]]:
        torch_seed, *env_seeds = draw_seeds(self.args.seed, stream, step, 1 + count)
        with torch.random.fork_rng(devices=[0] if self.args.cuda else []):
            torch.manual_seed(torch_seed)
            yield env_seeds

    def score(self, step: int, poll: Callable = lambda: None) -> dict[str, float]:
        metrics: dict[str, float] = {}
        with self.own_randomness("eval", step, self.args.eval_episodes) as seeds:
            for suite, make_envs in self.suites.items():
                with contextlib.closing(make_envs(seeds)) as envs:
                    scores = play_episodes(self.act, envs, self.args, poll)
                metrics |= {f"{suite}/{name}": score for name, score in scores.items()}
        ctypes.CDLL(None).malloc_trim(0)  # or malloc keeps the closed environments' pages
        return metrics

    @torch.no_grad()
    def film(self, folder: Path, step: int, poll: Callable = lambda: None) -> Path:
        """Save the first 1,000 steps of one episode as a GIF."""
        frames: list[Image.Image] = []
        with self.own_randomness("video", step, 1) as seeds:
            envs = self.suites["eval"](seeds, "rgb_array")
            episode = Episodes(envs)
            while len(frames) < 1000 and not episode.ended[0]:
                poll()
                frames.append(ImageOps.contain(Image.fromarray(envs.render()[0]), (256, 256)))
                action, *_ = self.agent.act(as_tensor(episode.obs).to(get_device(self.args)))
                episode.send(action.cpu().numpy())
                episode.receive()
        path = folder / "videos" / f"step-{step}.gif"
        path.parent.mkdir(exist_ok=True)
        frames[0].save(path, save_all=True, append_images=frames[1:], duration=40, loop=0)
        return path


def evaluate_saved_run(evaluator: Evaluator, args: Args) -> None:
    folder = Path(args.run_dir or "")
    refuse_changes(read_config(folder), args, allowed={"seed"})
    step = load_checkpoint(folder, {"agent": evaluator.agent})["global_step"]
    print(json.dumps({"global_step": step} | evaluator.score(step)), flush=True)
    if args.capture_video:
        print(f"video: {evaluator.film(folder, step)}", file=sys.stderr)


# ------------------------- Plumbing: the device and the fast path -------------------------


def get_device(args: Args) -> torch.device:
    return torch.device("cuda" if args.cuda else "cpu")


def set_up_torch(args: Args) -> None:
    torch.manual_seed(args.seed)
    torch.set_num_threads(1 if args.cuda else args.num_threads)
    # "high" is TF32. "medium" sends float32 products to oneDNN, which on AMD is twice as fast as
    # MKL. It rounds them only on a CPU with AMX, so that one must not get it.
    cpu = torch.cpu.get_capabilities()
    on_cpu = "medium" if cpu.get("avx512_bf16") and not cpu.get("amx_bf16") else "highest"
    torch.set_float32_matmul_precision("high" if args.cuda else on_cpu)
    torch.use_deterministic_algorithms(args.torch_deterministic, warn_only=True)
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = not args.torch_deterministic
    if not args.cuda:  # have malloc reuse large blocks, not map fresh pages for each activation
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX
        ctypes.CDLL(None).mallopt(-1, -1)  # M_TRIM_THRESHOLD


def as_tensor(obs: np.ndarray) -> Tensor:
    """Frames stay uint8; vectors become float32."""
    return torch.from_numpy(obs if obs.ndim > 2 else obs.astype(np.float32))


def allocate(examples: list[Tensor], shape: tuple[int, ...], flags: str) -> list[Tensor]:
    """Zeros of `shape` for each example [1, ...], or an error if they cannot fit."""
    needed = math.prod(shape) * sum(x.nbytes for x in examples)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    memory = torch.cuda.mem_get_info()[0] if examples[0].is_cuda else memory
    require(
        needed < 0.9 * memory,
        f"{flags} needs a {needed / 1e9:,.1f} GB buffer, but memory holds {memory / 1e9:.1f} GB",
    )
    return [x.new_zeros(*shape, *x.shape[1:]) for x in examples]


def make_adam(parameters: Any, rate: float, eps: float, args: Args) -> torch.optim.Adam:
    """The rate is a tensor, because a CUDA graph would freeze a float."""
    lr = torch.tensor(rate, device=get_device(args))
    return torch.optim.Adam(parameters, lr, eps=eps, fused=True, capturable=args.cudagraphs)


def compiled(function: Callable, args: Args) -> Callable:
    return torch.compile(function, dynamic=False) if args.compile else function


def graphed(function: Callable, args: Args) -> Callable:
    """Run `function` eagerly three times, capture it as a CUDA graph, then replay that.

    Every call is a real step. A replay skips the Python: `function` must keep its shapes, read
    whatever changes from tensors that are written in place, and never call .item(). The next
    call overwrites the outputs.
    """
    if not args.cudagraphs:
        return function
    graph, stream, calls = torch.cuda.CUDAGraph(), torch.cuda.Stream(), itertools.count()
    fixed_inputs: list[Tensor] = []
    outputs = None

    def replay(*inputs: Tensor) -> Any:
        nonlocal outputs
        call = next(calls)
        if call == 0:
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
    """Takes observations on the host; returns them on the device, then the policy's outputs."""
    device = get_device(args)

    @torch.no_grad()
    def act(obs: Tensor) -> tuple[Tensor, ...]:
        obs = obs.to(device, non_blocking=True)
        return obs, *policy(obs)

    return graphed(act, args)


# -------------------------------- Plumbing: the run folder --------------------------------

FORMAT_VERSION = 1
SOURCE = Path(__file__).read_bytes()


def as_json(args: Args) -> dict[str, Any]:
    """The flags as they read back from config.json, where a tuple is a list and a path is text."""
    return json.loads(json.dumps(vars(args), default=str))


def get_settings(args: Args) -> dict[str, Any]:
    return {name: value for name, value in as_json(args).items() if name not in RUN_FLAGS}


def read_config(folder: Path) -> dict[str, Any]:
    try:
        config = json.loads((folder / "config.json").read_text())
        require(config["format_version"] <= FORMAT_VERSION, f"{folder} needs a newer script")
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"error: {folder} has no readable run config.json: {error}") from error
    return config


def refuse_changes(config: dict[str, Any], args: Args, allowed: set[str]) -> None:
    foreign = sorted(set(config["settings"]) - vars(args).keys())
    require(not foreign, f"{args.run_dir} was written by {config['script']}, with flags {foreign}")
    saved = as_json(Args()) | config["args"]  # a flag added since then had its default
    changes = [
        f"--{name.replace('_', '-')} was {saved[name]}, now {value}"
        for name, value in get_settings(args).items()
        if value != saved[name] and name not in allowed
    ]
    require(not changes, f"{args.run_dir} holds a run with other settings: {'; '.join(changes)}")


def write_atomically(path: Path, write: Callable) -> None:
    partial_path = path.with_name(path.name + ".partial")
    with partial_path.open("wb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())
    partial_path.replace(path)


def load_checkpoint(folder: Path, parts: dict[str, Any]) -> dict[str, Any]:
    """Load each part in place. Returns the run's progress."""
    path = folder / "checkpoint.pt"
    try:
        with zipfile.ZipFile(path) as archive:  # torch.load skips the checksums
            require(archive.testzip() is None, f"{path} is damaged: a checksum fails")
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        for name, part in parts.items():
            if isinstance(part, torch.optim.Optimizer):  # keep this device's options and rate
                checkpoint[name]["param_groups"] = part.state_dict()["param_groups"]
            part.load_state_dict(checkpoint[name])
        return checkpoint["progress"]
    except Exception as error:
        raise SystemExit(f"error: {path} is missing or damaged: {error}") from error


def make_run_folder(args: Args) -> Path:
    if args.run_dir:
        Path(args.run_dir).mkdir(parents=True, exist_ok=True)
        return Path(args.run_dir)
    name = re.sub(r"[^\w.=+-]", "-", f"{args.env_id}__{args.exp_name}__{args.seed}")
    for stamp in itertools.count(int(time.time())):
        with contextlib.suppress(FileExistsError):
            os.makedirs(folder := Path("runs", f"{name}__{stamp}"))
            break
    return folder


def describe_run(args: Args) -> dict[str, Any]:
    libraries = ["torch", "envpool", "gymnasium", "numpy"]
    return {
        "format_version": FORMAT_VERSION,
        "script": Path(__file__).name,
        "sources": [hashlib.sha256(SOURCE).hexdigest()[:12]],
        "totals": [args.total_timesteps],
        "run_id": uuid.uuid4().hex[:12],
        "args": as_json(args),
        "settings": list(get_settings(args)),
        "versions": {name: importlib.metadata.version(name) for name in libraries},
        "hardware": {
            "gpu": torch.cuda.get_device_name() if args.cuda else None,
            "cpu": torch.cpu.get_capabilities()["cpu_name"],
            "cores": os.cpu_count(),
            "python": platform.python_version(),
        },
        "finished": False,
    }


def start_wandb(folder: Path, run_id: str, args: Args) -> Any:
    import wandb  # here, so that a run without --track does not wait for it

    setting = json.dumps(get_settings(args) | {"seed": None}, sort_keys=True).encode()
    try:
        tracker = wandb.init(
            project=args.wandb_project_name,
            entity=args.wandb_entity,
            id=run_id,
            resume="allow",
            name=f"{args.env_id}__{args.exp_name}__{args.seed}",
            group=f"{args.env_id}__{args.exp_name}"[:100] + f"_{zlib.crc32(setting):08x}",
            config=vars(args),
            dir=folder,
        )
    except wandb.Error as error:
        raise SystemExit(f"error: --track: {error} (WANDB_MODE=offline needs no login)") from error
    tracker.define_metric("*", step_metric="global_step")
    script = Path(__file__)
    tracker.log_code(str(folder), "source", lambda path: Path(path).match(f"{script.stem}*.py"))
    return tracker


class Run:
    """Keeps the run's folder: metrics, evaluations, checkpoints, resuming and wandb.

    The checkpoint is the point of truth. A resume drops the metric rows that came after it,
    and wandb gets a row only once a checkpoint covers it, so none is lost or doubled.
    """

    def __init__(self, args: Args, evaluator: Evaluator, parts: dict, metrics: BinaryIO) -> None:
        self.args, self.evaluator, self.parts, self.metrics = args, evaluator, parts, metrics
        self.folder, self.config = Path(metrics.name).parent, describe_run(args)
        self.step, self.evaluated_step, self.elapsed = 0, 0, 0.0
        if metrics.tell() or (self.folder / "checkpoint.pt").exists():
            self.resume()
        self.write_config()
        script = self.folder / Path(__file__).name
        if script.exists() and script.read_bytes() != SOURCE:
            script = script.with_stem(f"{script.stem}_from_step_{self.step}")
        write_atomically(script, lambda file: file.write(SOURCE))

        self.tracker: Any = args.track and start_wandb(self.folder, self.config["run_id"], args)
        self.unsent: list[dict[str, float]] = []
        if self.tracker and not self.tracker.offline:  # rows that a kill kept from the server
            metrics.seek(0)
            self.unsent = [json.loads(row) for row in metrics][self.tracker.step :]
        print(f"{self.folder}: step {self.step:,} on {get_device(args)}", file=sys.stderr)
        style: dict[str, Any] = {"unit": "step", "unit_scale": True, "initial": self.step}
        self.bar = tqdm(total=args.total_timesteps, smoothing=0, disable=None, **style)
        self.plain_line = partial(tqdm.format_meter, total=args.total_timesteps, ncols=0, **style)
        self.began = self.logged_at = time.perf_counter()
        self.signal, self.status = 0, ""

    def resume(self) -> None:
        saved, total = read_config(self.folder), self.args.total_timesteps
        progress = load_checkpoint(self.folder, self.parts)
        self.step, self.evaluated_step = progress["global_step"], progress["evaluated_step"]
        self.elapsed = progress["elapsed"]
        if saved["finished"] and total <= self.step:
            print(f"{self.folder} finished at step {self.step:,}; nothing to do", file=sys.stderr)
            raise SystemExit(0)
        reached = min(self.step, saved["args"]["total_timesteps"])
        require(total >= reached, f"the run is already past --total-timesteps {total}")
        require(self.metrics.tell() >= progress["metrics_bytes"], f"{self.metrics.name} lost rows")
        self.metrics.truncate(progress["metrics_bytes"])
        self.config["run_id"] = saved["run_id"]
        for history in "sources", "totals":
            self.config[history] = list(dict.fromkeys(saved[history] + self.config[history]))

    def write_config(self) -> None:
        text = json.dumps(self.config, indent=1).encode()
        write_atomically(self.folder / "config.json", lambda file: file.write(text))

    def on_signal(self, signum: int, frame: object) -> None:
        self.signal = signum
        os.write(2, b"\nsaving at the end of this iteration (Ctrl-\\ quits at once)\n")

    def stop_if_signalled(self) -> None:
        if self.signal:
            self.save()
            folder = shlex.quote(str(self.folder))
            tqdm.write(f"stopped; to resume, run it again with --run-dir {folder}", sys.stderr)
            raise SystemExit(128 + self.signal)

    def keep_training(self) -> bool:
        """Between iterations: stop, evaluate and checkpoint as they fall due."""
        self.stop_if_signalled()
        total, evals = self.args.total_timesteps, self.args.num_evals
        if min(self.step, total) * evals // total > self.evaluated_step * evals // total:
            self.save()
            self.log(self.evaluator.score(self.step, self.stop_if_signalled))
            self.evaluated_step = self.step
        if time.perf_counter() - self.saved_at >= self.args.checkpoint_seconds:
            self.save()
            if self.bar.disable:
                line = self.plain_line(n=self.step, elapsed=self.saved_at - self.began)
                print(line, self.status, file=sys.stderr)
        return self.step < total

    def log(self, metrics: dict[str, float], steps: int = 0) -> None:
        """Write one row. `steps` is how many environment steps it covers."""
        if bad := [name for name, value in metrics.items() if not math.isfinite(value)]:
            raise FloatingPointError(f"non-finite {', '.join(bad)}")
        seconds = time.perf_counter() - self.logged_at
        self.logged_at += seconds
        self.elapsed += seconds
        self.step += steps
        row = {"global_step": self.step, "time/elapsed": self.elapsed} | metrics
        if steps:
            row["charts/SPS"] = steps / seconds
        row["charts/memory_gb"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        if self.args.cuda:
            row["charts/gpu_memory_gb"] = torch.cuda.max_memory_reserved() / 1e9
        self.metrics.write(json.dumps(row).encode() + b"\n")
        self.metrics.flush()
        if self.tracker:
            self.unsent.append(row)
        if "charts/episodic_return" in row:
            self.status = f"return {row['charts/episodic_return']:,.1f}"
            self.bar.set_postfix_str(self.status, refresh=False)
        self.bar.update(min(steps, self.args.total_timesteps - self.step + steps))
        if scores := [f"{name} {x:,.1f}" for name, x in metrics.items() if name.startswith("eval")]:
            tqdm.write(f"step {self.step:,}: {', '.join(scores)}", sys.stderr)

    def save(self) -> None:
        checkpoint = {name: part.state_dict() for name, part in self.parts.items()}
        if bad := [name for name, x in checkpoint["agent"].items() if not x.isfinite().all()]:
            raise FloatingPointError(f"non-finite {bad[0]}")
        os.fsync(self.metrics.fileno())
        checkpoint["progress"] = {
            "global_step": self.step,
            "evaluated_step": self.evaluated_step,
            "elapsed": self.elapsed,
            "metrics_bytes": self.metrics.seek(0, os.SEEK_END),
        }
        write_atomically(self.folder / "checkpoint.pt", partial(torch.save, checkpoint))
        for row in self.unsent:
            self.tracker.log(row)
        self.unsent, self.saved_at = [], time.perf_counter()

    def finish(self) -> None:
        self.save()
        if self.args.capture_video:
            video = self.evaluator.film(self.folder, self.step, self.stop_if_signalled)
            tqdm.write(f"video: {video}", sys.stderr)
            if self.tracker:
                import wandb

                self.tracker.log({"video": wandb.Video(str(video), format="gif")}, commit=False)
            self.log({})  # the row that carries the video
            self.save()
        self.config["finished"] = True
        self.write_config()


@contextlib.contextmanager
def open_run(args: Args, evaluator: Evaluator, **parts: Any) -> Iterator[Run]:
    """Start or resume a run that checkpoints `parts`. Holds the folder's lock and the signals."""
    with contextlib.ExitStack() as stack:
        try:
            args.run_dir = str(folder := make_run_folder(args))
            if (folder / "config.json").exists():
                refuse_changes(read_config(folder), args, allowed=set())
            metrics = stack.enter_context((folder / "metrics.jsonl").open("a+b"))
            fcntl.flock(metrics, fcntl.LOCK_EX | fcntl.LOCK_NB)
            run = Run(args, evaluator, parts, metrics)
        except BlockingIOError:
            require(False, f"{folder} is in use by another process")
        except OSError as error:
            require(False, f"cannot write the run folder: {error}")
        stack.enter_context(run.tracker or contextlib.nullcontext())
        stack.enter_context(run.bar)
        for signum in signal.SIGINT, signal.SIGTERM:
            stack.callback(signal.signal, signum, signal.signal(signum, run.on_signal))
        torch.manual_seed(draw_seeds(args.seed, "torch", run.step, 1)[0])
        try:
            run.save()
            yield run
            run.finish()
        except FloatingPointError as error:
            require(False, f"{error} after step {run.step:,}. The last checkpoint is kept")


# ---------------------------------------- Training ----------------------------------------


STEPS_PER_ROW = 500


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    set_up_torch(args)
    make_envs = partial(make_continuous_envs, args)
    probe = make_envs([0])
    agent = SacAgent(probe, args).to(get_device(args))
    evaluator = Evaluator(agent, {"eval": make_envs}, args)
    if args.evaluate:
        return evaluate_saved_run(evaluator, args)

    buffer = ReplayBuffer(probe, args)
    optimizers = make_sac_optimizers(agent, args)
    act = make_actor(compiled(agent.act, args), args)
    update_cycle = make_update_cycle(agent, optimizers, buffer, args)

    with open_run(args, evaluator, agent=agent, buffer=buffer, **optimizers) as run:
        episodes = Episodes(make_envs(draw_seeds(args.seed, "train", run.step, args.num_envs)))
        collect = partial(collect_step, episodes, act, buffer, args)
        while run.keep_training():
            step = min(run.step + STEPS_PER_ROW, args.total_timesteps)
            metrics = train_until(step, collect, update_cycle, buffer, args)
            metrics |= episode_metrics(episodes) | {"charts/learning_rate": args.policy_lr}
            run.log(metrics, steps=buffer.added - run.step)


if __name__ == "__main__":
    main()
