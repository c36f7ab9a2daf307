"""The benchmark's stand-in for a heavy simulator."""

import time
from typing import Any

import gymnasium as gym
from gymnasium.envs.classic_control import PendulumEnv


class SlowPendulum(PendulumEnv):
    """Each step first keeps a core busy for 2 ms."""

    def step(self, action: Any) -> Any:
        end = time.thread_time() + 0.002
        while time.thread_time() < end:
            pass
        return super().step(action)


gym.register("SlowPendulum-v0", SlowPendulum, max_episode_steps=200)  # type: ignore[arg-type]
