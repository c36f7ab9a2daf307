"""Small tasks with known answers. The scripts reach them as toy_envs:Name-v0."""

import os
import random
import signal
import time

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Sequence, Tuple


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

    def __init__(self, unit=1.0):
        self.unit = unit

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(2), -self.unit * (action[0] - 12) ** 2, True, False, {}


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
        reward = float(np.all(action == self.colour))
        return self.frame(), reward, self.t == 4, False, {}


class Camera(Colours):
    action_space = Box(-1.0, 1.0, (1,))


class Table(gym.Env):
    """A small MDP. Action a in state s pays PAY[s, a] and leads to NEXT[s, a], or ends at -1."""

    NEXT = np.array([[1, 2, -1], [3, 3, -1], [-1, -1, -1], [-1, -1, -1]])
    PAY = np.array([[0, 0, 0.2], [0, 0, -0.3], [0, -1, -1], [0, 0, 0]])
    observation_space, action_space = Discrete(4), Discrete(3, start=5)

    def reset(self, *, seed=None, options=None):
        self.state = 0
        return 0, {}

    def step(self, action):
        reward, self.state = self.PAY[self.state, action - 5], self.NEXT[self.state, action - 5]
        return max(self.state, 0), reward, self.state < 0, False, {}


class Dials(Toy):
    """One step with dials of different sizes. Each pays 1 on its highest setting."""

    action_space = MultiDiscrete([[2, 5], [3, 1]], start=[[0, -2], [7, 0]])

    def step(self, action):
        assert self.action_space.contains(action)
        return np.zeros(2), float((action == [[1, 2], [9, 0]]).sum()), True, False, {}


class Ragged(Toy):
    observation_space = Sequence(Discrete(2))


class Aim(gym.Env):
    """Aim at a mark that is in view. Bounds of `low` and `high` stand for -1 and 1."""

    observation_space = Box(-1, 1, (1,), np.float64)
    opened = open_now = most_open = 0

    def __init__(self, low=-1, high=1, dtype="float64", pay=0, seconds=0, dice="own"):
        self.action_space = Box(np.array(low, dtype), np.array(high, dtype), dtype=dtype)
        self.pay, self.seconds, self.dice = pay, seconds, dice
        Aim.opened, Aim.open_now = Aim.opened + 1, Aim.open_now + 1
        Aim.most_open = max(Aim.most_open, Aim.open_now)

    def close(self):
        Aim.open_now -= 1

    def look(self):
        own = self.dice == "own"
        self.mark = self.np_random.uniform(-1, 1) if own else np.random.random() - random.random()
        return np.array([self.mark])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if self.dice == "reseeded" and seed is not None:
            np.random.seed(seed)
            random.seed(seed)
        return self.look(), {"contacts": np.ones(self.np_random.integers(4))}

    def step(self, action):
        assert self.action_space.contains(action)
        time.sleep(self.seconds)
        low, high = self.action_space.low.flat[0], self.action_space.high.flat[0]
        miss = 2 * (float(np.ravel(action)[0]) - low) / (high - low) - 1 - self.mark
        info = {"is_success": abs(miss) < 0.5, "contacts": np.ones(self.np_random.integers(4))}
        return self.look(), self.pay - miss**2, False, False, info


class Nested(Aim):
    """The mark is among observations of every kind."""

    observation_space = Dict(
        mark=Aim.observation_space,
        grid=Box(0, 9, (2, 2), np.uint8),
        extras=Tuple([Discrete(3, start=1), MultiDiscrete([2, 3]), MultiBinary(2)]),
    )

    def look(self):
        extras = self.np_random.integers(1, 4), np.array([1, 2]), np.int8([0, 1])
        return {"mark": super().look(), "grid": np.uint8([[1, 2], [3, 4]]), "extras": extras}


for task in Aim, Nested:
    gym.register(f"{task.__name__}-v0", task, max_episode_steps=5, disable_env_checker=True)
for task in TwoSteps, Peak, Endless, Camera, Ragged, Table, Dials:
    gym.register(f"{task.__name__}-v0", task, disable_env_checker=True)


def scripted(*plans):
    return gym.vector.SyncVectorEnv([lambda plan=plan: Scripted(plan) for plan in plans])
