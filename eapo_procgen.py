"""EAPO (Entropy Advantage Policy Optimisation) on Procgen: the generalisation experiment.

EAPO maximises return plus tau times the entropy of the whole trajectory (Eq. 6). It is PPO
with three changes: a second critic predicts the discounted sum of -log pi; GAE on -log pi
gives an entropy advantage A_H; and the policy follows A_V + tau * A_H, with no entropy bonus.
The agent trains on 200 levels and is tested on the others. Equation numbers are those of the
paper, arXiv 2407.18143.

    python eapo_procgen.py --env-id starpilot --tau 0.02

The method is in `soft_advantages`, `eapo_loss` and the loop in `main`, at the end of the file.
You can change any of them without reading the two sections marked "Plumbing".
"""

import contextlib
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
from typing import Annotated, Any, BinaryIO, Literal, NamedTuple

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
Growth = Annotated[float, number(float, "1 or more", lambda x: x >= 1)]
CORES = len(os.sched_getaffinity(0))

TUNED_PROCGEN = {"width_multiplier": 2, "average_pool": True}


@dataclasses.dataclass
class Args:
    env_id: str = "starpilot"
    """the game: starpilot, StarPilot or StarpilotEasy-v0"""
    seed: Whole = 1
    """seeds the weights, the sampling and every environment"""
    exp_name: str = Path(__file__).stem
    """names this method in run folders, wandb and reports"""
    total_timesteps: Count = 25_000_000
    """environment steps to train for, rounded up to whole rollouts"""
    preset: Literal["paper", "tuned"] = "paper"
    """the set of defaults; those shown here are the paper's"""

    # Levels
    num_levels: Whole = 200
    """how many levels to train on; 0 means all, which leaves none unseen"""
    distribution_mode: str | None = None
    """easy, hard, extreme, memory or exploration; by default the id's mode, or else easy"""

    # EAPO
    tau: NonNegative = 0.02
    """the temperature: the weight of trajectory entropy against return"""
    anneal_tau: bool = False
    """lower the temperature linearly to 0"""
    entropy_gamma: Fraction = 0.8
    """the entropy discount"""
    entropy_gae_lambda: Fraction = 0.95
    """lambda of the entropy GAE"""
    entropy_critic_coef: NonNegative = 0.5
    """c2: the entropy critic's loss relative to the value loss"""

    # PPO
    learning_rate: NonNegative = 5e-4
    """Adam's learning rate"""
    anneal_lr: bool = False
    """lower the learning rate linearly to 0"""
    num_envs: Count = 64
    """parallel environments"""
    num_steps: Count = 256
    """steps per environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches per epoch"""
    update_epochs: Count = 3
    """passes over each rollout"""
    gamma: Fraction = 0.995
    """the reward discount"""
    horizon_growth: Growth = 1.0
    """raise gamma, slowly at first, until the horizon 1 / (1 - gamma) is this many times as long"""
    gae_lambda: Fraction = 0.8
    """lambda of the reward GAE"""
    norm_adv: bool = True
    """standardise the advantage in each minibatch"""
    clip_coef: Positive = 0.1
    """the surrogate's clip range"""
    vf_coef: NonNegative = 0.5
    """c1: the weight of the critic's loss"""
    max_grad_norm: Positive = 0.5
    """gradients are clipped to this norm"""
    target_kl: Positive | None = None
    """skip the remaining epochs once an epoch's mean KL passes this"""
    popart_beta: Fraction = 0.03
    """the step size of PopArt's moving averages; 0 turns PopArt off"""

    # Network
    width_multiplier: Count = 1
    """scales the CNN's 16, 32 and 32 channels"""
    average_pool: bool = False
    """average the last feature map over space instead of flattening it"""

    # The run. These flags and --total-timesteps may change when it resumes.
    run_dir: str | None = None
    """the run's folder, resumed if it exists; by default a new one under runs/"""
    evaluate: bool = False
    """score the checkpoint in --run-dir instead of training"""
    num_evals: Whole = 10
    """evenly spaced evaluations, the last at the end"""
    eval_episodes: Count = 100
    """episodes in each evaluation"""
    eval_max_steps: Count = 10_000
    """an evaluation episode that has not ended by itself is cut here"""
    capture_video: bool = False
    """record one episode of the final policy"""
    checkpoint_seconds: NonNegative = 15.0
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
    """run the CNN in bfloat16, if the GPU or CPU has it"""
    torch_deterministic: bool = True
    """use deterministic kernels, so that a seed fixes the weights"""
    num_threads: Count = CORES
    """CPU threads; by default the cores that this process may use"""

    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on the preset. A flag that is given beats them."""
        return TUNED_PROCGEN if self.preset == "tuned" else {}

    def resolve(self) -> None:
        resolve_procgen(self)
        check_minibatches(self)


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


def check_minibatches(args: Args) -> None:
    size, left_over = divmod(args.num_envs * args.num_steps, args.num_minibatches)
    require(
        not left_over,
        f"--num-minibatches {args.num_minibatches} does not divide "
        f"--num-envs {args.num_envs} x --num-steps {args.num_steps}",
    )
    require(size > 1, f"--num-minibatches {args.num_minibatches} leaves one sample in each")


# -------------------------------------- Environments --------------------------------------

EnvFactory = Callable[..., Any]  # (seeds, render_mode=None) -> one environment per seed
STREAMS = ["torch", "train", "eval", "video"]


def draw_seeds(seed: int, stream: str, step: int, count: int) -> list[int]:
    """Unrelated int32 seeds for each run, purpose and resume. `seed + i` would overlap."""
    sequence = np.random.SeedSequence([seed, STREAMS.index(stream), step])
    return (sequence.generate_state(count) >> 1).tolist()


GAMES = (
    *("bigfish", "bossfight", "caveflyer", "chaser", "climber", "coinrun", "dodgeball", "fruitbot"),
    *("heist", "jumper", "leaper", "maze", "miner", "ninja", "plunder", "starpilot"),
)
LEVELS = 2**31 - 1


def split_procgen_id(env_id: str) -> tuple[str, str | None]:
    """The game and the mode in an id: ("starpilot", "easy") for StarpilotEasy-v0."""
    name = re.sub(r"[-_ ]|v0$", "", env_id.lower())
    mode = re.search(r"(easy|hard|extreme|memory|exploration)$", name)
    return (name[: mode.start()], mode[0]) if mode else (name, None)


def resolve_procgen(args: Args) -> None:
    """Settle the id's spelling and the mode."""
    game, id_mode = split_procgen_id(args.env_id)
    near = difflib.get_close_matches(game, GAMES) or GAMES
    require(game in GAMES, f"unknown Procgen game {args.env_id}. Try: {', '.join(near)}")
    mode = (args.distribution_mode or id_mode or "easy").lower()
    require(id_mode in (None, mode), f"{args.env_id} contradicts --distribution-mode {mode}")
    args.env_id, args.distribution_mode = f"{game.title()}{mode.title()}-v0", mode
    require(args.env_id in envpool.list_all_envs(), f"{game} has no --distribution-mode {mode}")
    require(args.num_levels < LEVELS, f"--num-levels must be below {LEVELS}")


def make_procgen_envs(
    args: Args, seeds: list[int], render_mode: str | None = None, unseen: bool = False
) -> Any:
    """The training levels are those below --num-levels, and the unseen ones are all the rest."""
    try:
        return envpool.make_gymnasium(
            args.env_id,
            num_envs=len(seeds),
            env_seed=seeds,
            num_threads=min(args.num_threads, len(seeds)),
            start_level=args.num_levels if unseen else 0,
            num_levels=LEVELS - args.num_levels if unseen else args.num_levels,
            channel_first=False,
            render_mode=render_mode,
        )
    except ImportError as error:
        raise SystemExit("error: Procgen needs Qt 5: sudo apt-get install libqt5gui5") from error


def procgen_suites(args: Args) -> dict[str, EnvFactory]:
    make_envs = partial(make_procgen_envs, args)
    return {"eval": partial(make_envs, unseen=True), "eval_train": make_envs}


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
# Shapes: T steps, N environments, B samples, A action dimensions, K critic outputs.


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class PopArt(nn.Module):
    """A linear layer that predicts normalised targets, with statistics for each output."""

    def __init__(self, inputs: int, outputs: int, beta: float) -> None:
        super().__init__()
        self.beta = beta
        # Zero, because `update` would keep random first predictions, and their errors.
        self.linear = orthogonal(nn.Linear(inputs, outputs), 0.0)
        self.mean = nn.Buffer(torch.zeros(outputs))
        self.var = nn.Buffer(torch.zeros(outputs))
        self.std = nn.Buffer(torch.ones(outputs))

    def forward(self, features: Tensor) -> Tensor:
        """Predictions [B, K] in the targets' own units."""
        return self.linear(features) * self.std + self.mean

    @torch.no_grad()
    def update(self, targets: Tensor) -> None:
        """Move the statistics towards targets [B, K], and the layer so that no prediction moves."""
        if self.beta == 0 or len(targets) == 0:
            return
        shift = targets.mean(0) - self.mean
        self.var.lerp_(targets.var(0, correction=0) + (1 - self.beta) * shift**2, self.beta)
        std = self.var.sqrt().clamp(min=1e-4)
        self.linear.weight.mul_((self.std / std)[:, None])
        self.linear.bias.mul_(self.std).sub_(self.beta * shift).div_(std)
        self.mean.add_(self.beta * shift)
        self.std.copy_(std)


def folded_conv(x: Tensor, weight: Tensor) -> Tensor:
    """F.conv2d(x, weight, padding=1) for a 3x3 kernel, in a form that suits a GPU.

    cuDNN is slow on few channels. So view each run of `fold` pixels in a row as one pixel with
    `fold` times the channels, and give every output pixel in a run its own shifted kernel.
    """
    (count, channels, height, width), outputs = x.shape, len(weight)
    fold = max([1] + [n for n in (2, 4, 8) if n * channels <= 64 and width % n == 0])
    shifted = [F.pad(weight, (fold - 1 + i, 2 * fold - 2 - i)) for i in range(fold)]
    kernel = torch.cat(shifted).unflatten(3, (3, fold)).permute(0, 2, 3, 4, 1).flatten(3)
    x = x.permute(0, 2, 3, 1).reshape(count, height, width // fold, fold * channels)
    x = F.conv2d(x.permute(0, 3, 1, 2), kernel.permute(0, 3, 1, 2), padding=1)
    return x.permute(0, 2, 3, 1).reshape(count, height, width, outputs).permute(0, 3, 1, 2)


class Conv3x3(nn.Conv2d):
    """An ordinary convolution. A plain nn.Conv2d can take its place."""

    bias: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        if not torch.compiler.is_compiling():  # uncompiled, folding launches many small kernels
            return super().forward(x)
        x = folded_conv(x, self.weight)
        return x + self.bias.to(x.dtype)[:, None, None]


def with_filter_norm(layer: nn.Conv2d | nn.Linear, norm: float) -> nn.Module:
    """Zero the biases and scale each filter to the given norm."""
    weight = layer.weight.data
    weight.copy_(norm * F.normalize(weight.flatten(1)).view_as(weight))
    layer.get_parameter("bias").data.zero_()
    return layer


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = with_filter_norm(Conv3x3(channels, channels), 6**-0.25)
        self.second = with_filter_norm(Conv3x3(channels, channels), 6**-0.25)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.second(self.first(x.relu()).relu())


class ImpalaAgent(nn.Module):
    """A categorical policy and a critic with K outputs, on one IMPALA CNN."""

    def __init__(self, envs: Any, args: Args, num_critics: int) -> None:
        super().__init__()
        height, width, channels = envs.single_observation_space.shape
        self.bf16, self.average_pool = args.bf16, args.average_pool
        self.cnn = nn.Sequential()
        for stack_width in 16, 32, 32:
            inputs, channels = channels, stack_width * args.width_multiplier
            self.cnn.append(with_filter_norm(Conv3x3(inputs, channels), 1.0))
            self.cnn.append(nn.MaxPool2d(3, stride=2, padding=1))
            self.cnn.extend([ResidualBlock(channels), ResidualBlock(channels)])
        self.cnn.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        cells = 1 if args.average_pool else math.ceil(height / 8) * math.ceil(width / 8)
        self.hidden = with_filter_norm(nn.Linear(cells * channels, 256), 1.4)
        self.actor_head = orthogonal(nn.Linear(256, int(envs.single_action_space.n)), 0.01)
        self.critic_head = PopArt(256, num_critics, args.popart_beta)

    def features(self, obs: Tensor) -> Tensor:
        """From uint8 frames [B, H, W, 3] to float32 features [B, 256]."""
        with torch.autocast(obs.device.type, torch.bfloat16, self.bf16, cache_enabled=False):
            x = self.cnn(obs.permute(0, 3, 1, 2) / 255).relu().permute(0, 2, 3, 1)  # [B, h, w, C]
            x = self.hidden(x.mean((1, 2)) if self.average_pool else x.flatten(1))
        return x.float().relu()

    def policy(self, features: Tensor) -> Tensor:
        """log pi of every action, [B, A]."""
        return self.actor_head(features).log_softmax(-1)

    def values(self, features: Tensor) -> Tensor:
        return self.critic_head(features)  # [B, K]

    def log_prob(self, log_pi: Tensor, action: Tensor) -> Tensor:
        """A masked sum, because the deterministic gradient of gather() is slow on CUDA."""
        taken = action[:, None] == torch.arange(log_pi.shape[-1], device=action.device)
        return (log_pi * taken).sum(-1)

    def act(self, obs: Tensor) -> tuple[Tensor, ...]:
        """The action for the environment, log pi [B], the action to store, the features."""
        log_pi = self.policy(features := self.features(obs))
        gumbel = -(-torch.rand_like(log_pi).log()).log()
        action = (log_pi + gumbel).argmax(-1)  # an exact sample from pi
        return action, self.log_prob(log_pi, action), action, features

    def forward(self, obs: Tensor, action: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """log pi(action | obs) [B], the policy's entropy [B], values [B, K]."""
        log_pi = self.policy(features := self.features(obs))
        entropy = -(log_pi.exp() * log_pi).sum(-1)
        return self.log_prob(log_pi, action), entropy, self.values(features)


Agent = ImpalaAgent

# --------------------------------------- Advantages ---------------------------------------


class Rollout(NamedTuple):
    """What the advantages are computed from, on the host."""

    rewards: np.ndarray  # [T, N]
    terminated: np.ndarray  # [T, N]
    truncated: np.ndarray  # [T, N]
    log_probs: np.ndarray  # [T, N]
    values: np.ndarray  # [T + 1, N, K]


def gae(rollout: Rollout, rewards: np.ndarray, gamma: list[float], lam: list[float]) -> np.ndarray:
    """Generalised advantage estimation (Eq. 15) on K reward streams at once, [T, N, K].

    After an episode's last step, values[t + 1] is that of its final observation. A time-out
    bootstraps from it and a termination does not; both cut the trace.
    """
    alive = ~rollout.terminated[..., None]
    decay = np.multiply(gamma, lam) * (alive & ~rollout.truncated[..., None])
    advantages = rewards + np.array(gamma) * alive * rollout.values[1:] - rollout.values[:-1]
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return advantages


def soft_advantages(rollout: Rollout, args: Args) -> tuple[np.ndarray, np.ndarray]:
    """The soft advantage [T, N], and the targets [T, N, 2] of the value and entropy critics."""
    rewards = np.stack([rollout.rewards, -rollout.log_probs], axis=-1)
    gammas = [args.gamma, args.entropy_gamma]
    lambdas = [args.gae_lambda, args.entropy_gae_lambda]
    advantages = gae(rollout, rewards, gammas, lambdas)  # A_V and A_H
    soft = advantages[..., 0] + args.tau * advantages[..., 1]  # Eq. 17
    return soft, advantages + rollout.values[:-1]


# ------------------------------------------ Loss ------------------------------------------


class Batch(NamedTuple):
    """What the loss reads, on the device: [T, N, ...] as stored, [B, ...] in a minibatch."""

    obs: Tensor
    actions: Tensor
    log_probs: Tensor
    values: Tensor  # [..., K], as predicted during the rollout
    targets: Tensor  # [..., K]
    advantages: Tensor
    real: Tensor  # False on filler steps


def real_mean(x: Tensor, real: Tensor) -> Tensor:
    """The mean over real steps. Masking keeps the shapes fixed, as a CUDA graph needs."""
    return (x * real).sum() / real.sum().clamp(min=1)


def clipped_surrogate(log_probs: Tensor, batch: Batch, args: Args) -> dict[str, Tensor]:
    """PPO's policy loss (minus Eq. 18) and its diagnostics."""
    advantages, real = batch.advantages, batch.real
    if args.norm_adv:
        advantages = (advantages - real_mean(advantages, real)) * real
        variance = advantages.square().sum() / (real.sum() - 1).clamp(min=1)
        advantages = advantages / (variance.sqrt() + 1e-8)
    log_ratio = (log_probs - batch.log_probs) * real
    ratio = log_ratio.exp()
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    return {
        "policy_loss": -real_mean(torch.min(ratio * advantages, clipped * advantages), real),
        "approx_kl": real_mean(ratio - 1 - log_ratio, real),
        "clipfrac": real_mean(ratio != clipped, real),
    }


def eapo_loss(agent: Agent, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise (Eq. 18-19), and the terms to log."""
    log_probs, entropy, values = agent(batch.obs, batch.actions)
    errors = ((values - batch.targets) / agent.critic_head.std).square()  # [B, 2], normalised
    terms = clipped_surrogate(log_probs, batch, args)
    terms["value_loss"] = real_mean(errors[:, 0], batch.real)
    terms["entropy_critic_loss"] = real_mean(errors[:, 1], batch.real)  # Eq. 16
    terms["entropy"] = real_mean(entropy, batch.real)  # only logged: EAPO has no entropy bonus
    critic_loss = terms["value_loss"] + args.entropy_critic_coef * terms["entropy_critic_loss"]
    return terms["policy_loss"] + args.vf_coef * critic_loss, terms


# ----------------------------------- Rollout and update -----------------------------------


@torch.no_grad()
def allocate_batch(agent: Agent, envs: Any, args: Args) -> Batch:
    """Storage that is filled in place, so that a CUDA graph always finds it."""
    obs = as_tensor(envs.reset()[0]).to(get_device(args))
    _, log_prob, action, features = agent.act(obs)
    values = agent.values(features)
    examples = [obs, action, log_prob, values, values, log_prob, log_prob.bool()]
    return Batch(*allocate(examples, (args.num_steps, args.num_envs), "--num-steps x --num-envs"))


def start_pools(family: Callable, step: int, args: Args) -> list[Episodes]:
    """The training environments. With a GPU, many envpool environments run faster as two pools."""
    seeds = draw_seeds(args.seed, "train", step, args.num_envs)
    half, odd = divmod(args.num_envs, 2)
    if not args.cuda or odd or half < 16 or args.env_id not in envpool.list_all_envs():
        return [Episodes(family(args, seeds))]
    args = dataclasses.replace(args, num_threads=math.ceil(args.num_threads / 2))
    return [Episodes(family(args, seeds[:half])), Episodes(family(args, seeds[half:]))]


@torch.no_grad()
def collect_rollout(pools: list[Episodes], agent: Agent, act: Callable, batch: Batch) -> Rollout:
    """Play T steps into `batch`. While one pool simulates, the policy acts for the other."""
    seen, steps, threads = [], [], torch.get_num_threads()
    torch.set_num_threads(1)  # more would take the simulator's cores
    for t, (i, pool) in itertools.product(range(len(batch.obs)), enumerate(pools)):
        if t > 0:
            steps.append(pool.receive())
        obs, env_action, log_prob, action, features = act(as_tensor(pool.obs))
        rows = slice(i * len(obs), (i + 1) * len(obs))
        slots = [batch.obs[t, rows], batch.actions[t, rows], batch.log_probs[t, rows]]
        torch._foreach_copy_(slots, [obs, action, log_prob])
        seen.append(features.clone())
        pool.send(env_action.cpu().numpy())
    steps += [pool.receive() for pool in pools]
    torch.set_num_threads(threads)
    last_obs = as_tensor(np.concatenate([pool.obs for pool in pools])).to(batch.obs.device)
    features = torch.cat([*seen, agent.features(last_obs)])
    values = torch.cat([agent.values(x) for x in features.split(4096)])
    values = values.unflatten(0, (-1, len(last_obs)))  # [T + 1, N, K]

    fields = zip(*steps, strict=True)
    rewards, terminated, truncated, real = (np.reshape(x, batch.real.shape) for x in fields)
    batch.values.copy_(values[:-1])
    batch.real.copy_(torch.from_numpy(real))
    log_probs = batch.log_probs.cpu().numpy()
    return Rollout(rewards, terminated, truncated, log_probs, values.cpu().numpy())


def make_gradient_step(
    loss_fn: Callable, agent: Agent, optimizer: torch.optim.Optimizer, batch: Batch, args: Args
) -> Callable[[Tensor], dict[str, Tensor]]:
    """One Adam step on the samples at the given indices."""

    def minibatch_loss(indices: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        minibatch = Batch(*(x.flatten(0, 1).index_select(0, indices) for x in batch))
        loss, terms = loss_fn(agent, minibatch, args)
        return loss, {name: term.detach() for name, term in terms.items()}

    fast_loss = compiled(minibatch_loss, args)

    def gradient_step(indices: Tensor) -> dict[str, Tensor]:
        loss, terms = fast_loss(indices)
        optimizer.zero_grad()
        loss.backward()
        terms["grad_norm"] = nn.utils.clip_grad_norm_(agent.parameters(), args.max_grad_norm)
        optimizer.step()
        return terms

    return graphed(gradient_step, args)


def update(gradient_step: Callable, args: Args) -> dict[str, float]:
    """Run the epochs of shuffled minibatches. Returns the mean of each logged term."""
    history = []
    for _ in range(args.update_epochs):
        order = torch.randperm(args.num_envs * args.num_steps, device=get_device(args))
        for indices in order.chunk(args.num_minibatches):
            terms = gradient_step(indices)
            history.append(torch.stack(list(terms.values())))
        if args.target_kl is not None:
            epoch = mean_losses(terms, history[-args.num_minibatches :])
            if epoch["losses/approx_kl"] > args.target_kl:
                break
    return mean_losses(terms, history)


def mean_losses(terms: dict[str, Tensor], history: list[Tensor]) -> dict[str, float]:
    means = torch.stack(history).mean(0).tolist()
    return {f"losses/{name}": mean for name, mean in zip(terms, means, strict=True)}


def critic_metrics(batch: Batch, popart: PopArt) -> dict[str, float]:
    """For each critic output: its fit, its PopArt statistics and the size of its advantage."""
    metrics: dict[str, Tensor] = {}
    targets, values = batch.targets[batch.real], batch.values[batch.real]
    for k, prefix in enumerate(["", "entropy_"][: len(popart.std)]):
        metrics[f"popart/{prefix}mean"] = popart.mean[k]
        metrics[f"popart/{prefix}std"] = popart.std[k]
        if len(targets) > 1:
            spread = (targets - values)[:, k].std()
            metrics[f"charts/{prefix}advantage_std"] = spread
            if (variance := targets[:, k].var()) > 0:
                metrics[f"losses/{prefix}explained_variance"] = 1 - spread**2 / variance
    return {name: value.item() for name, value in metrics.items()}


def scheduled(args: Args, step: int) -> Args:
    """The flags with the temperature and the discount that are due at this step."""
    progress = step / args.total_timesteps
    tau = args.tau * (1 - progress) if args.anneal_tau else args.tau
    gamma = args.gamma + (1 - args.gamma) * (1 - args.horizon_growth ** -(progress**2))
    return dataclasses.replace(args, tau=tau, gamma=gamma)


def set_learning_rate(optimizer: torch.optim.Optimizer, step: int, args: Args) -> float:
    rate = args.learning_rate * (1 - step / args.total_timesteps if args.anneal_lr else 1)
    optimizer.param_groups[0]["lr"].fill_(rate)
    return rate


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


def main(argv: list[str] | None = None) -> None:
    args = parse_args(argv)
    set_up_torch(args)
    make_envs = partial(make_procgen_envs, args)
    probe = make_envs([0])
    agent = ImpalaAgent(probe, args, num_critics=2).to(get_device(args))
    evaluator = Evaluator(agent, procgen_suites(args), args)
    if args.evaluate:
        return evaluate_saved_run(evaluator, args)

    batch = allocate_batch(agent, probe, args)
    optimizer = make_adam(agent.parameters(), args.learning_rate, 1e-5, args)
    act = make_actor(compiled(agent.act, args), args)
    gradient_step = make_gradient_step(eapo_loss, agent, optimizer, batch, args)

    with open_run(args, evaluator, agent=agent, optimizer=optimizer) as run:
        pools = start_pools(make_procgen_envs, run.step, args)
        while run.keep_training():
            start = time.perf_counter()
            rollout = collect_rollout(pools, agent, act, batch)
            metrics = episode_metrics(*pools) | {"time/rollout": time.perf_counter() - start}

            now = scheduled(args, run.step)
            metrics |= {"charts/tau": now.tau, "charts/gamma": now.gamma}
            advantages, targets = soft_advantages(rollout, now)
            batch.advantages.copy_(torch.from_numpy(advantages))
            batch.targets.copy_(torch.from_numpy(targets))
            agent.critic_head.update(batch.targets[batch.real])

            metrics["charts/learning_rate"] = set_learning_rate(optimizer, run.step, args)
            metrics |= update(gradient_step, args) | critic_metrics(batch, agent.critic_head)
            run.log(metrics, steps=args.num_envs * args.num_steps)


if __name__ == "__main__":
    main()
