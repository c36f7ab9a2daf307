"""Small tasks with known answers. The scripts reach them as toy_envs:Name-v0."""

import os
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete


class Toy(gym.Env):
    observation_space = Box(-np.inf, np.inf, (2,), np.float64)
    action_space = Box(-np.inf, np.inf, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return np.zeros(2), {}


class Scripted(Toy):
    """Episodes of the given (length, times out), in a cycle. Step t of episode e pays 10e + t."""

    def __init__(self, episodes):
        self.episodes, self.episode = episodes, 0

    def step(self, action):
        self.t += 1
        length, times_out = self.episodes[self.episode % len(self.episodes)]
        reward, ended = 10.0 * self.episode + self.t, self.t == length
        self.episode += ended
        return np.array([self.t, 1.0]), reward, ended and not times_out, ended and times_out, {}


class TwoSteps(Toy):
    """The first action x costs x^2. The second, y, costs (y e^x)^2, so a low x buys entropy."""

    def step(self, action):
        self.t += 1
        if self.t == 1:
            self.x = float(action[0])
            return np.array([1.0, self.x]), -(self.x**2), False, False, {}
        return np.array([1.0, self.x]), -((action[0] * np.exp(self.x)) ** 2), True, False, {}


class Peak(Toy):
    """One step on lopsided bounds, which it enforces. The reward peaks at 12."""

    action_space = Box(10.0, 16.0, (1,), np.float64)

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(2), -((action[0] - 12) ** 2), True, False, {}


class Endless(Toy):
    """Pays 1 for ever. TOY_FAULT="kind:step" makes it misbehave on that step.

    It is slow for as long as the file named by TOY_BRAKE exists.
    """

    action_space = Box(-1.0, 1.0, (1,))

    def step(self, action):
        self.t += 1
        if os.path.exists(os.environ.get("TOY_BRAKE", "")):
            time.sleep(0.03)
        kind, _, when = os.environ.get("TOY_FAULT", ":0").partition(":")
        fault = kind if self.t == int(when) else ""
        if fault.startswith("SIG"):
            os.kill(os.getpid(), signal.Signals[fault])
        obs = self.np_random.normal(size=2) * (np.inf if fault == "obs" else 1)
        return obs, {"reward": np.nan, "huge": 1e300}.get(fault, 1.0), False, False, {}


class Colours(gym.Env):
    """Four noisy 8x8 frames. The action that names the brightest channel pays 1."""

    observation_space = Box(0, 255, (8, 8, 3), np.uint8)
    action_space = Discrete(3)

    def frame(self):
        self.colour = self.np_random.integers(3)
        frame = self.np_random.integers(100, size=(8, 8, 3), dtype=np.uint8)
        frame[..., self.colour] += 150
        return frame

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self.frame(), {}

    def step(self, action):
        self.t += 1
        reward = float(action == self.colour)
        return self.frame(), reward, self.t == 4, False, {}


class Camera(Colours):
    action_space = Box(-1.0, 1.0, (1,))


for task in TwoSteps, Peak, Endless, Camera:
    gym.register(f"{task.__name__}-v0", task, disable_env_checker=True)


def scripted(*plans):
    return gym.vector.SyncVectorEnv([lambda plan=plan: Scripted(plan) for plan in plans])
