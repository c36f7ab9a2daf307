"""EAPO (Entropy Advantage Policy Optimisation) for continuous control.

EAPO maximises return plus tau times the entropy of the whole trajectory (Eq. 6). It is PPO
with three changes: a second critic predicts the discounted sum of -log pi; GAE on -log pi
gives an entropy advantage A_H; and the policy follows A_V + tau * A_H, with no entropy bonus.
The method ends with `main`. Equation numbers are the paper's (Choe and Kim, arXiv 2407.18143).

    python eapo_continuous.py --env-id Ant-v4 --tau 0.05
"""

from __future__ import annotations

import copy
import dataclasses
import math
import os
import time
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("GOMP_SPINCOUNT", "10000")  # idle torch threads give way to the simulator

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

CRITIC_OUTPUTS = 2  # the value V and the entropy critic V_H
ENTROPY_GAE = {  # Table 3. HalfCheetah's are the defaults in Args.
    "Ant": {"entropy_gamma": 0.95, "entropy_gae_lambda": 0.99},
    "Hopper": {"entropy_gamma": 0.999, "entropy_gae_lambda": 0.9},
    "Walker2d": {"entropy_gamma": 0.99, "entropy_gae_lambda": 0.999},
}
TUNED_CONTINUOUS = {
    "squash": True, "critic_width": 256, "critic_norm": True, "horizon_growth": 2.5,
    "learning_rate": 8e-4, "anneal_lr": True, "clip_coef": 0.25, "kl_limit": 0.05,
    "num_steps": 64, "num_minibatches": 4, "update_epochs": 5, "gae_lambda": 0.9,
}  # fmt: skip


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
    total_timesteps: Count = 10_000_000
    """environment steps to train for, rounded up to whole rollouts"""
    init_from: str | None = None
    """start from the weights and statistics of this run folder or kept checkpoint"""
    preset: Literal["paper", "tuned"] = "paper"
    """the set of defaults; those shown here are the paper's"""

    # EAPO
    tau: NonNegative = 0.05
    """the temperature: the weight of trajectory entropy against return"""
    anneal_tau: bool = False
    """lower the temperature linearly to 0"""
    scale_tau: bool = False
    """where the reward advantages are smaller than 1, lower the temperature in proportion"""
    entropy_gamma: Fraction = 0.95
    """the entropy discount; Ant, Hopper and Walker2d default to the paper's values"""
    entropy_gae_lambda: Fraction = 0.9
    """lambda of the entropy GAE; Ant, Hopper and Walker2d default to the paper's values"""
    entropy_critic_coef: NonNegative = 0.1
    """c2: the entropy critic's loss relative to the value loss"""

    # PPO
    learning_rate: NonNegative = 5e-5
    """Adam's learning rate"""
    anneal_lr: bool = False
    """lower the learning rate linearly to 0"""
    num_envs: Size = 32
    """parallel environments"""
    num_steps: Count = 256
    """steps per environment in a rollout"""
    num_minibatches: Count = 8
    """minibatches per epoch"""
    update_epochs: Count = 10
    """passes over each rollout"""
    gamma: Fraction = 0.99
    """the reward discount"""
    horizon_growth: Growth = 1.0
    """raise gamma, slowly at first, until the horizon 1 / (1 - gamma) is this many times as long"""
    gae_lambda: Fraction = 0.95
    """lambda of the reward GAE"""
    norm_adv: bool = True
    """standardise the advantage in each minibatch"""
    clip_coef: Positive = 0.15
    """the surrogate's clip range"""
    vf_coef: NonNegative = 0.5
    """c1: the weight of the critic's loss"""
    max_grad_norm: Positive = 1.0
    """gradients are clipped to this norm"""
    kl_limit: Positive | None = None
    """add to the loss however much each state's exact KL exceeds this"""
    target_kl: Positive | None = None
    """skip the remaining epochs once an epoch's mean KL passes this"""
    popart_beta: Fraction = 0.03
    """the step size of PopArt's moving averages; 0 turns PopArt off"""

    # Network
    actor_width: Size = 256
    """units in each of the policy's two hidden layers"""
    critic_width: Size = 512
    """units in each of the critic's two hidden layers"""
    critic_norm: bool = False
    """put a LayerNorm after the critic's first layer"""
    squash: bool = False
    """fit actions to their bounds with tanh, and use that exact density, instead of clipping"""
    scale_actions: bool = True
    """the policy acts from -1 to 1, and the task gets that stretched over its own bounds"""

    job: Job = dataclasses.field(default_factory=lambda: Job())
    """evaluation, logging and hardware, which may change when a run resumes"""

    def defaults(self) -> dict[str, Any]:
        """The defaults that depend on the preset and the task. A flag that is given beats them."""
        if self.preset == "tuned":
            return TUNED_CONTINUOUS | {"tau": 0.3, "anneal_tau": True, "scale_tau": True}
        return ENTROPY_GAE.get(registered_id(self.env_id).split("-")[0], {})

    def resolve(self) -> None:
        self.env_id = registered_id(self.env_id)


def make_continuous_envs(args: Args, seeds: list[int], **options: Any) -> Envs:
    envs = make_vector_env(args, seeds, wrappers=[], **options)
    return Envs(envs, seeds, args.scale_actions)


# ---------------------------------------- Networks ----------------------------------------
# Shapes: T steps, N environments, B samples, A action dimensions, K critic outputs.


def orthogonal(layer: nn.Linear, gain: float) -> nn.Linear:
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


def mlp(inputs: int, width: int, layer_norm: bool = False) -> nn.Sequential:
    first, second = (orthogonal(nn.Linear(size, width), math.sqrt(2)) for size in (inputs, width))
    norm = [nn.LayerNorm(width)] if layer_norm else []
    return nn.Sequential(first, *norm, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))


class PopArt(nn.Module):
    """A linear layer that predicts normalised targets, with statistics for each output."""

    def __init__(self, inputs: int, outputs: int, beta: float) -> None:
        super().__init__()
        self.beta = beta
        self.linear = orthogonal(nn.Linear(inputs, outputs), 0.0)  # `update` would keep any noise
        self.mean = nn.Buffer(torch.zeros(outputs))
        self.var = nn.Buffer(torch.zeros(outputs))
        self.std = nn.Buffer(torch.ones(outputs))

    def forward(self, features: Tensor) -> Tensor:
        return self.linear(features) * self.std + self.mean  # [B, K], in the targets' own units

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


class ObservationNorm(nn.Module):
    """Standardises by all observations so far and clips. An input that never varied becomes 0."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.count = nn.Buffer(torch.zeros((), dtype=torch.int64))
        self.mean = nn.Buffer(torch.zeros(size))
        self.var = nn.Buffer(torch.ones(size))

    def forward(self, obs: Tensor) -> Tensor:
        return ((obs - self.mean) * (self.var + 1e-8).rsqrt() * self.var.sign()).clamp(-10, 10)

    def update(self, obs: Tensor) -> None:
        self.count.add_(len(obs))
        weight, shift = len(obs) / self.count, obs.mean(0) - self.mean
        self.var.lerp_(obs.var(0, correction=0) + (1 - weight) * shift**2, weight)
        self.var.mul_(self.var > 1e-13 * self.mean**2)  # less than that is rounding
        self.mean.add_(weight * shift)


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


class GaussianAgent(nn.Module):
    """A Gaussian policy with a state-dependent sigma, and a separate critic with K outputs."""

    def __init__(self, task: Task, args: Args) -> None:
        super().__init__()
        (obs_size,), space = task.obs_shape, task.action_space
        self.obs_norm = ObservationNorm(obs_size)
        self.actor = mlp(obs_size, args.actor_width)
        self.actor_head = orthogonal(nn.Linear(args.actor_width, 2 * space.shape[0]), 0.01)
        self.critic = mlp(obs_size, args.critic_width, args.critic_norm)
        self.critic_head = PopArt(args.critic_width, CRITIC_OUTPUTS, args.popart_beta)
        self.squash = Squash(space) if args.squash else None
        self.low_precision = args.job.autocast

        mean_bias, sigma_bias = self.actor_head.bias.data.chunk(2)
        sigma_bias.fill_(math.log(math.expm1(math.exp(-1))))  # sigma starts at 1/e
        if not args.squash:  # start near 0, but inside the bounds, where actions have an effect
            mean_bias.copy_(torch.as_tensor(np.clip(0, space.low, space.high)))

    def features(self, obs: Tensor) -> Tensor:
        return self.obs_norm(obs)  # what the policy and the critic share

    def policy(self, features: Tensor) -> torch.distributions.Normal:
        mean, sigma = self.actor_head(self.actor(features)).chunk(2, dim=-1)  # [B, A] each
        return torch.distributions.Normal(mean, F.softplus(sigma) + 1e-5, validate_args=False)

    def values(self, features: Tensor) -> Tensor:
        with self.low_precision():  # not for the policy: a small sigma would magnify the rounding
            hidden = self.critic(features)
        return self.critic_head(hidden.float())  # [B, K]

    def log_prob(self, policy: torch.distributions.Normal, actions: Tensor) -> Tensor:
        log_probs = policy.log_prob(actions).sum(-1)
        return log_probs - self.squash.log_slope(actions) if self.squash else log_probs

    def act(self, obs: Tensor, deterministic: bool = False) -> dict[str, Tensor]:
        """The environment gets `env_actions`, and the rollout stores every other entry."""
        policy = self.policy(features := self.features(obs))
        actions = policy.loc if deterministic else policy.rsample()  # sample() stalls the GPU
        step = {"features": features, "actions": actions}
        step["log_probs"] = self.log_prob(policy, actions)
        step |= {"mu": policy.loc, "sigma": policy.scale}  # not in the paper: for --kl-limit
        return step | {"env_actions": self.squash(actions) if self.squash else actions}

    def forward(self, obs: Tensor, actions: Tensor) -> dict[str, Any]:
        """The policy, log pi(actions | obs) [B], the entropy [B] and the values [B, K]."""
        policy = self.policy(features := self.features(obs))
        entropy = policy.entropy().sum(-1)
        if self.squash:  # no closed form: estimate it at the action, reparameterised
            noise = ((actions - policy.loc) / policy.scale).detach()
            entropy = entropy + self.squash.log_slope(policy.loc + policy.scale * noise)
        log_probs, values = self.log_prob(policy, actions), self.values(features)
        return {"policy": policy, "log_probs": log_probs, "entropy": entropy, "values": values}


# ---------------------------------- Advantages and loss -----------------------------------


class Batch(Namespace):
    """Named tensors: [T, N, ...] in a rollout, [B, ...] in a minibatch.

    It holds obs, actions, log_probs, values, next_values, rewards, terminated, truncated, real,
    advantages and targets. `real` is False on filler steps, which only reset an environment.
    """


def gae(rollout: Batch, rewards: Tensor, output: int, gamma: float, lam: float) -> Tensor:
    """Eq. 15 against one critic output, [T, N]. A time-out bootstraps, and both ends cut."""
    values, next_values = rollout.values[..., output], rollout.next_values[..., output]
    alive = (~rollout.terminated).double()
    deltas = rewards + gamma * alive * next_values - values
    decay = (gamma * lam * alive * ~rollout.truncated).cpu().numpy()
    advantages = deltas.cpu().numpy()  # many small steps are faster in numpy
    for t in reversed(range(len(rewards) - 1)):
        advantages[t] += decay[t] * advantages[t + 1]
    return torch.from_numpy(advantages).to(rewards.device)


def soft_advantages(rollout: Batch, args: Args) -> dict[str, Tensor]:
    """The soft advantage [T, N], and the targets [T, N, 2] of the value and entropy critics."""
    entropy_rewards = -rollout.log_probs
    a_v = gae(rollout, rollout.rewards, 0, args.gamma, args.gae_lambda)
    a_h = gae(rollout, entropy_rewards, 1, args.entropy_gamma, args.entropy_gae_lambda)
    targets = rollout.values + torch.stack([a_v, a_h], dim=-1)
    if args.scale_tau:  # not in the paper: without this, entropy drowns out small rewards
        a_h = a_h * real_mean(a_v.square(), rollout.real).sqrt().clamp(1e-4, 1)
    return {"advantages": (a_v + args.tau * a_h).float(), "targets": targets.float()}  # Eq. 17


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


def eapo_loss(agent: Any, batch: Batch, args: Args) -> tuple[Tensor, dict[str, Tensor]]:
    """The loss to minimise (Eq. 18-19), and the terms to log."""
    new = agent(batch.obs, batch.actions)
    errors = ((new["values"] - batch.targets) / agent.critic_head.std).square()  # [B, 2]
    terms = clipped_surrogate(new["log_probs"], batch, args)
    if args.kl_limit:  # not in the paper: pull back the states that the clip let go too far
        old = torch.distributions.Normal(batch.mu, batch.sigma, validate_args=False)
        kl = torch.distributions.kl_divergence(old, new["policy"]).sum(-1)
        terms["policy_loss"] += real_mean((kl - args.kl_limit).relu(), batch.real)
    terms["value_loss"] = real_mean(errors[:, 0], batch.real)
    terms["entropy_critic_loss"] = real_mean(errors[:, 1], batch.real)  # Eq. 16
    terms["entropy"] = real_mean(new["entropy"], batch.real)  # only logged: there is no bonus
    critic_loss = terms["value_loss"] + args.entropy_critic_coef * terms["entropy_critic_loss"]
    return terms["policy_loss"] + args.vf_coef * critic_loss, terms


# ---------------------------------------- Training ----------------------------------------


@torch.no_grad()
def collect_rollout(pools: list[Envs], agent: Any, act: Callable, args: Args) -> dict[str, Tensor]:
    """Play T steps. On a GPU there are two pools: one simulates while the other's policy acts."""
    steps, outcomes, threads = [], [], torch.get_num_threads()
    torch.set_num_threads(1)  # more would take the simulator's cores
    for t in range(args.num_steps):
        for pool in pools:
            if t > 0:
                outcomes.append(pool.receive())
            step = act(pool.obs)
            pool.send(step["env_actions"])
            steps.append({name: x.clone() for name, x in step.items() if name != "env_actions"})
    outcomes += [pool.receive() for pool in pools]
    torch.set_num_threads(threads)
    rollout = stack_steps(steps, args.num_steps) | stack_steps(outcomes, args.num_steps)
    last_obs = torch.cat([pool.obs for pool in pools]).to(args.job.device)
    features = torch.cat([rollout.pop("features").flatten(0, 1), agent.features(last_obs)])
    values = torch.cat([agent.values(x) for x in features.split(4096)])
    values = values.unflatten(0, (-1, args.num_envs))  # [T + 1, N, K]
    return rollout | {"values": values[:-1], "next_values": values[1:]}


def make_gradient_step(
    loss_fn: Callable, agent: Any, optimizer: torch.optim.Optimizer, rollout: Batch, args: Args
) -> Callable[[Tensor], dict[str, Tensor]]:
    """One Adam step on the samples at the given indices."""
    stored = vars(rollout)

    def minibatch_loss(indices: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        batch = {k: x.flatten(0, 1).index_select(0, indices) for k, x in stored.items()}
        loss, terms = loss_fn(agent, Batch(**batch), args)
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
        order = torch.randperm(args.num_envs * args.num_steps, device=args.job.device)
        for indices in order.chunk(args.num_minibatches):
            terms = gradient_step(indices)
            history.append(torch.stack(list(terms.values())))
        epoch = history[-args.num_minibatches :]
        if args.target_kl and mean_losses(terms, epoch)["losses/approx_kl"] > args.target_kl:
            break
    return mean_losses(terms, history)


def scheduled(args: Args, step: int) -> dict[str, float]:
    """The flags that change during a run, at this step."""
    progress = step / args.total_timesteps
    return {
        "learning_rate": args.learning_rate * (1 - progress if args.anneal_lr else 1),
        "tau": args.tau * (1 - progress if args.anneal_tau else 1),
        "gamma": args.gamma + (1 - args.gamma) * (1 - args.horizon_growth ** -(progress**2)),
    }


def main(argv: list[str] | None = None) -> dict[str, float]:
    """Train, or score a saved run. Returns the final scores."""
    args = parse_args(argv)
    set_up_torch(args)
    task = probe_task(make_continuous_envs, args, "Box")
    agent = GaussianAgent(task, args).to(args.job.device)
    evaluator = Evaluator(agent, task, args, eval=make_continuous_envs)
    if args.job.evaluate:
        return evaluate_saved_run(evaluator, args)

    check_rollout_size(task, args)
    rollout, now = Batch(), copy.copy(args)  # `store` refills both, where CUDA graphs read them
    optimizer = make_adam(agent.parameters(), args.learning_rate, 1e-5, args)
    act = make_actor(compiled(agent.act, args), args)
    gradient_step = make_gradient_step(eapo_loss, agent, optimizer, rollout, now)

    with open_run(args, evaluator, agent=agent, optimizer=optimizer) as run:
        pools = run.start_envs(make_continuous_envs)
        while run.keep_training():
            start = time.perf_counter()
            store(rollout, collect_rollout(pools, agent, act, args), args)
            metrics = episode_metrics(pools) | {"time/rollout": time.perf_counter() - start}

            store(now, due := scheduled(args, run.step), args)
            store(rollout, soft_advantages(rollout, now), args)
            agent.critic_head.update(rollout.targets[rollout.real])
            set_learning_rate(optimizer, now.learning_rate)
            metrics |= update(gradient_step, now) | critic_metrics(rollout, agent.critic_head)
            agent.obs_norm.update(rollout.obs.flatten(0, 1))  # last, so that the data is on-policy
            metrics |= {f"charts/{name}": value for name, value in due.items()}
            run.log(metrics, steps=args.num_envs * args.num_steps)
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
