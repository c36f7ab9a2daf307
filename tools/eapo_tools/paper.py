"""The paper's tasks and published figures (arXiv 2407.18143)."""

import re

MUJOCO_TASKS = ["Ant-v4", "HalfCheetah-v4", "Hopper-v4", "Walker2d-v4"]

# The minimum and maximum return in easy mode, from the Procgen paper (Cobbe et al., 2020).
SCORE_RANGE = {
    "bigfish": (1, 40),
    "bossfight": (0.5, 13),
    "caveflyer": (3.5, 12),
    "chaser": (0.5, 13),
    "climber": (2, 12.6),
    "coinrun": (5, 10),
    "dodgeball": (1.5, 19),
    "fruitbot": (-1.5, 32.4),
    "heist": (3.5, 10),
    "jumper": (3, 10),
    "leaper": (3, 10),
    "maze": (5, 10),
    "miner": (1.5, 13),
    "ninja": (3.5, 10),
    "plunder": (4.5, 30),
    "starpilot": (2.5, 64),
}
GAMES = list(SCORE_RANGE)

# The paper tabulates no MuJoCo returns, so they are scaled by Tianshou's PPO at 3M steps.
TIANSHOU_PPO = {"Ant": 4079, "HalfCheetah": 7337, "Hopper": 3128, "Walker2d": 4896}

# Table 1: the test return after 25M steps, as (mean, standard deviation) over 10 seeds.
TABLE_1_COLUMNS = [("EAPO", 0.02), ("EAPO", 0.005), ("PPO", 0.01), ("PPO", 0.001)]
TABLE_1 = {
    "bigfish": [(19.89, 2.14), (17.88, 1.46), (12.84, 1.54), (12.56, 2.86)],
    "bossfight": [(7.49, 0.77), (9.58, 0.66), (7.61, 0.76), (5.15, 3.32)],
    "caveflyer": [(7.03, 0.32), (6.48, 0.57), (6.32, 0.7), (6.3, 0.63)],
    "chaser": [(10.5, 0.46), (11.12, 0.3), (11.12, 0.45), (10.64, 0.4)],
    "climber": [(7.43, 0.87), (8.0, 0.5), (6.78, 0.68), (6.22, 0.48)],
    "coinrun": [(8.34, 0.24), (8.31, 0.22), (8.13, 0.22), (7.38, 2.48)],
    "dodgeball": [(13.64, 0.68), (11.59, 0.86), (8.51, 0.98), (7.2, 1.14)],
    "fruitbot": [(27.28, 0.74), (26.5, 0.9), (25.91, 1.26), (25.34, 1.18)],
    "heist": [(3.75, 0.66), (2.97, 0.67), (2.11, 0.54), (1.68, 0.5)],
    "jumper": [(5.7, 0.46), (5.76, 0.27), (5.21, 0.45), (5.17, 0.44)],
    "leaper": [(8.24, 0.52), (7.75, 0.33), (6.54, 0.9), (6.61, 1.06)],
    "maze": [(6.5, 0.48), (5.7, 0.27), (5.38, 0.56), (5.45, 0.31)],
    "miner": [(10.13, 0.38), (8.9, 0.84), (8.6, 0.76), (8.06, 0.94)],
    "ninja": [(6.49, 0.47), (6.07, 0.46), (6.09, 0.63), (5.87, 0.58)],
    "plunder": [(9.0, 0.71), (7.66, 1.15), (4.16, 0.55), (3.94, 1.23)],
    "starpilot": [(54.33, 3.41), (52.12, 1.95), (49.4, 3.72), (50.57, 2.4)],
}


def task_name(env_id: str) -> str:
    """One spelling for each of the paper's tasks: Ant-v4 for ant, maze for MazeEasy-v0."""
    game = re.sub(r"easy(-v0)?$", "", env_id.lower())
    if game in GAMES:
        return game
    spellings = {s: task for task in MUJOCO_TASKS for s in (task.lower(), task.lower()[:-3])}
    return spellings.get(env_id.lower(), env_id)


def is_procgen(env_id: str) -> bool:
    return re.sub(r"(easy|hard|extreme|memory|exploration)(-v0)?$", "", env_id.lower()) in GAMES


def score_range(task: str) -> tuple[float, float] | None:
    """The returns that normalise to 0 and 1, if the task has any."""
    if (name := task.split("-")[0]) in TIANSHOU_PPO:
        return 0, TIANSHOU_PPO[name]
    return SCORE_RANGE.get(task)
