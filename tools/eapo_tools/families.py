"""The task families: what the sweep, the report and the benchmark know about each."""

from typing import Any, NamedTuple

from . import paper


class Family(NamedTuple):
    title: str
    tasks: list[str]  # of the sweep's grid
    methods: dict[str, str]  # of the sweep's grid: the script and flags of each exp_name
    more_methods: dict[str, str]  # run only when --methods names them
    make_envs: str  # the scripts' function for these tasks
    runs_per_gpu: int  # at most
    figure: str  # the name of its learning curves in a report
    per_task_flags: tuple[str, ...] = ()  # one method may set these differently on each task


FAMILIES = {
    "mujoco": Family(
        title="Continuous control",
        tasks=paper.MUJOCO_TASKS,
        methods={
            "eapo": "eapo_continuous.py",
            "ppo_ent0.01": "ppo_baseline.py --ent-coef 0.01",
            "ppo_ent0.001": "ppo_baseline.py --ent-coef 0.001",
            "ppo_ent0.0001": "ppo_baseline.py --ent-coef 0.0001",
            "ppo_tau0.05": "ppo_baseline.py --tau 0.05",
        },
        more_methods={
            "eapo_tuned": "eapo_continuous.py --preset tuned",
            "ppo_tuned": "ppo_baseline.py --preset tuned",
            "sac": "sac_baseline.py",
            "eapo_trpo": "eapo_trpo.py",
            "trpo": "eapo_trpo.py --tau 0",
            "eapo_bins7": "eapo_discrete.py --action-bins 7",
        },
        make_envs="make_continuous_envs",
        runs_per_gpu=8,  # they wait on the simulator
        figure="figure1",
        per_task_flags=("entropy_gamma", "entropy_gae_lambda"),
    ),
    "discrete": Family(
        title="Discrete actions",
        tasks=["CartPole-v1", "Acrobot-v1", "LunarLander-v3", "MiniGrid-DoorKey-8x8-v0"],
        methods={"eapo": "eapo_discrete.py", "ppo_ent0.01": "eapo_discrete.py --ent-coef 0.01"},
        more_methods={"ppo": "eapo_discrete.py --ent-coef 0"},
        make_envs="make_discrete_envs",
        runs_per_gpu=8,
        figure="discrete",
        per_task_flags=(  # those with other defaults on MiniGrid
            *("tau", "anneal_tau", "entropy_gamma", "gamma", "gae_lambda"),
            *("update_epochs", "num_envs", "num_steps", "total_timesteps"),
        ),
    ),
    "procgen": Family(
        title="Procgen",
        tasks=paper.GAMES,
        methods={
            "eapo_tau0.02": "eapo_procgen.py --tau 0.02",
            "eapo_tau0.005": "eapo_procgen.py --tau 0.005",
            "ppo_ent0.01": "ppo_baseline.py --ent-coef 0.01",
            "ppo_ent0.001": "ppo_baseline.py --ent-coef 0.001",
        },
        more_methods={
            "eapo_tuned": "eapo_procgen.py --preset tuned",
            "ppo_tuned": "ppo_baseline.py --preset tuned --ent-coef 0.01",
        },
        make_envs="make_procgen_envs",
        runs_per_gpu=1,
        figure="figure2",
    ),
}


def family_of(task: str, flags: dict[str, Any] | None = None) -> str:
    """Only a run's flags tell whether a task is discrete. One with binned actions is not."""
    if flags and flags.get("action_bins", True) is None:
        return "discrete"
    return "procgen" if paper.is_procgen(task) else "mujoco"
