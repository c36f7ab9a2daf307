"""What the benchmark sets beside a script: Stable-Baselines3, or the simulator alone.

    python -m eapo_tools.peers sb3 eapo_continuous --total-timesteps 1e5 --run-dir DIR

The flags are the script's own, so the task and the settings are too. torch keeps its defaults,
as for any user of Stable-Baselines3; OMP_NUM_THREADS sets its threads. Timings go to
DIR/metrics.jsonl under the script's metric names.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from sb3_contrib import TRPO
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import VecEnv, VecNormalize

from . import scripts
from .families import FAMILIES, family_of


class Stopwatch:
    def __init__(self, folder: Path, steps_per_row: int) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.file = (folder / "metrics.jsonl").open("x", buffering=1)
        self.steps_per_row, self.step = steps_per_row, 0
        self.simulator = self.rollout = 0.0
        self.began = self.last = time.perf_counter()

    def reach(self, step: int) -> None:
        if step - self.step >= self.steps_per_row:
            now = time.perf_counter()
            row = {"global_step": step, "time/elapsed": now - self.began}
            row["charts/SPS"] = (step - self.step) / (now - self.last)
            row |= {"time/simulator": self.simulator, "time/rollout": self.rollout}
            print(json.dumps(row), file=self.file)
            self.step, self.last, self.simulator, self.rollout = step, now, 0.0, 0.0


class PoolAdapter(VecEnv):
    """Stable-Baselines3 expects an ended episode to restart within the same step."""

    def __init__(self, envs: Any, stopwatch: Stopwatch) -> None:
        self.envs, self.stopwatch = envs, stopwatch
        super().__init__(envs.num_envs, envs.single_observation_space, envs.single_action_space)

    def reset(self) -> np.ndarray:
        return self.envs.reset()[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        start = time.perf_counter()
        obs, rewards, terminated, truncated, _ = self.envs.step(self.actions)
        ended = terminated | truncated
        infos: list[dict] = [{} for _ in ended]
        for i in ended.nonzero()[0]:
            infos[i] = {"terminal_observation": obs[i].copy(), "TimeLimit.truncated": truncated[i]}
        if ended.any():
            fresh = self.envs.reset(options={"reset_mask": ended})[0]
            obs[ended] = fresh[ended] if len(fresh) == len(obs) else fresh
        self.stopwatch.simulator += time.perf_counter() - start
        return obs, rewards, ended, infos

    def get_attr(self, attr_name: str, indices: Any = None) -> list:
        return [getattr(self.envs, attr_name)] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    def close(self) -> None:
        self.envs.close()

    def set_attr(self, attr_name: str, value: Any, indices: Any = None) -> None:
        setattr(self.envs, attr_name, value)

    def env_method(self, method_name: str, *args: Any, indices: Any = None, **kwargs: Any) -> list:
        return getattr(self.envs, method_name)(*args, **kwargs)


class Timing(BaseCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch = stopwatch

    def _on_step(self) -> bool:
        return True

    def _on_rollout_start(self) -> None:
        self.stopwatch.reach(self.model.num_timesteps)
        self.start = time.perf_counter()

    def _on_rollout_end(self) -> None:
        self.stopwatch.rollout += time.perf_counter() - self.start

    def _on_training_end(self) -> None:
        self.stopwatch.reach(self.model.num_timesteps)


class ImpalaFeatures(BaseFeaturesExtractor):
    """The script's own trunk in float32, since Stable-Baselines3 has no IMPALA network."""

    def __init__(self, observation_space: gym.Space, agent: Any) -> None:
        super().__init__(observation_space, 256)
        self.agent = agent

    def forward(self, frames: torch.Tensor) -> torch.Tensor:
        return self.agent.features(frames.permute(0, 2, 3, 1))


def mlp_policy(args: Any, task: Any) -> dict[str, Any]:
    """The script's layer sizes and activation."""
    policy: dict[str, Any] = {
        "net_arch": {"pi": [args.actor_width] * 2, "vf": [args.critic_width] * 2}
    }
    if isinstance(task.action_space, gym.spaces.Box):
        return policy | {"activation_fn": torch.nn.ReLU, "log_std_init": -1}
    return policy | {"activation_fn": torch.nn.Tanh}


def make_trpo(script: Any, args: Any, task: Any, pool: VecEnv) -> BaseAlgorithm:
    return TRPO(
        "MlpPolicy", VecNormalize(pool, norm_reward=False), args.learning_rate, args.num_steps,
        args.num_envs * args.num_steps // args.num_minibatches, args.gamma, args.cg_iterations,
        args.cg_damping, args.backtrack_coef, args.backtracks, args.update_epochs, args.gae_lambda,
        target_kl=args.max_kl, policy_kwargs=mlp_policy(args, task), seed=args.seed,
        device=args.job.device,
    )  # fmt: skip


def make_ppo(script: Any, args: Any, task: Any, pool: VecEnv) -> BaseAlgorithm:
    policy: dict[str, Any]
    if task.frames:
        policy = {"net_arch": [], "normalize_images": False, "ortho_init": False}
        policy["features_extractor_class"] = ImpalaFeatures
        policy["features_extractor_kwargs"] = {"agent": script.ImpalaAgent(task, args)}
    else:
        policy, pool = mlp_policy(args, task), VecNormalize(pool, norm_reward=False)
    return PPO(
        "MlpPolicy", pool, args.learning_rate, args.num_steps,
        args.num_envs * args.num_steps // args.num_minibatches, args.update_epochs, args.gamma,
        args.gae_lambda, args.clip_coef, vf_coef=args.vf_coef, max_grad_norm=args.max_grad_norm,
        policy_kwargs=policy, seed=args.seed, device=args.job.device,
    )  # fmt: skip


def make_sac(script: Any, args: Any, task: Any, pool: VecEnv) -> BaseAlgorithm:
    layers = {"pi": [args.actor_width] * 2, "qf": [args.critic_width] * 2}
    return SAC(
        "MlpPolicy", pool, args.policy_lr, args.buffer_size, args.learning_starts, args.batch_size,
        args.polyak, args.gamma, gradient_steps=round(args.updates_per_step * args.num_envs),
        policy_kwargs={"net_arch": layers}, seed=args.seed, device=args.job.device,
    )  # fmt: skip


def simulate(envs: Any, steps: int, stopwatch: Stopwatch) -> None:
    """Step in lock-step, with actions like an untrained policy's."""
    space, rng = envs.single_action_space, np.random.default_rng(0)
    shape = (1000, envs.num_envs, *space.shape)
    if isinstance(space, gym.spaces.Discrete):
        actions = rng.integers(space.n, size=shape, dtype=np.int32)
    else:
        actions = rng.normal(0, math.exp(-1), shape).clip(space.low, space.high).astype(space.dtype)
    envs.reset()
    for i in range(math.ceil(steps / shape[1])):
        start = time.perf_counter()
        envs.step(actions[i % len(actions)])
        stopwatch.simulator = stopwatch.rollout = stopwatch.rollout + time.perf_counter() - start
        stopwatch.reach((i + 1) * shape[1])


def main(peer: str, script_name: str, *flags: str) -> None:
    script = scripts.load(script_name)
    args = script.parse_args(list(flags))
    args.job.bf16 = False
    make_envs = getattr(script, FAMILIES[family_of(args.env_id, vars(args))].make_envs)
    envs = make_envs(args, script.draw_seeds(args.seed, "train", 0, args.num_envs))
    stopwatch = Stopwatch(Path(args.job.run_dir), scripts.steps_per_row(script_name, *flags))
    if peer == "simulator":
        simulate(envs.envs, args.total_timesteps, stopwatch)
    else:
        make_model = {"sac_baseline": make_sac, "eapo_trpo": make_trpo}.get(script_name, make_ppo)
        model = make_model(script, args, envs.task, PoolAdapter(envs.envs, stopwatch))
        model.learn(args.total_timesteps, Timing(stopwatch))


if __name__ == "__main__":
    main(*sys.argv[1:])
