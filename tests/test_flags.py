"""Defaults, typed input, and the errors for bad input."""

import sys
from types import SimpleNamespace

import pytest

import eapo_continuous
import eapo_procgen
import ppo_baseline
from support import (
    DISCRETE,
    EAPO,
    EAPO_PROCGEN,
    PPO,
    SAC,
    checkpoint,
    contents,
    continuous,
    every_experiment,
    on_policy,
    over,
    rows,
    run,
)

TABLE_2 = {  # MuJoCo, Procgen
    "total_timesteps": (10_000_000, 25_000_000),
    "num_envs": (32, 64),
    "num_steps": (256, 256),
    "num_minibatches": (8, 8),
    "learning_rate": (5e-5, 5e-4),
    "update_epochs": (10, 3),
    "gamma": (0.99, 0.995),
    "gae_lambda": (0.95, 0.8),
    "clip_coef": (0.15, 0.1),
    "max_grad_norm": (1.0, 0.5),
    "popart_beta": (0.03, 0.03),
    "vf_coef": (0.5, 0.5),
    "anneal_lr": (False, False),
}
FAMILIES = [(eapo_continuous, "Ant-v4"), (eapo_procgen, "maze")]


@pytest.mark.parametrize("family", [0, 1])
def test_the_defaults_are_table_2(family):
    script, task = FAMILIES[family]
    args = script.parse_args(["--env-id", task])
    assert {name: getattr(args, name) for name in TABLE_2} == {
        k: v[family] for k, v in TABLE_2.items()
    }


@pytest.mark.parametrize(
    ("script", "task", "expected"),
    [
        (eapo_continuous, "Ant-v4", (0.05, 0.95, 0.99, 0.1)),
        (eapo_continuous, "walker2d-v5", (0.05, 0.99, 0.999, 0.1)),
        (eapo_continuous, "HalfCheetah-v5", (0.05, 0.95, 0.9, 0.1)),
        (eapo_continuous, "Hopper-v4", (0.05, 0.999, 0.9, 0.1)),
        (eapo_continuous, "HopperHop-v1", (0.05, 0.95, 0.9, 0.1)),
        (eapo_procgen, "maze", (0.02, 0.8, 0.95, 0.5)),
    ],
)
def test_the_defaults_are_table_3(script, task, expected):
    args = script.parse_args(["--env-id", task])
    assert (
        args.tau,
        args.entropy_gamma,
        args.entropy_gae_lambda,
        args.entropy_critic_coef,
    ) == expected


@pytest.mark.parametrize(("script", "task"), FAMILIES)
@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_the_baseline_shares_every_common_setting(script, task, preset):
    flags = ["--env-id", task, "--preset", preset]
    eapo, ppo = (s.get_flags(s.parse_args(flags)) for s in (script, ppo_baseline))
    assert {name for name in eapo.keys() & ppo.keys() if eapo[name] != ppo[name]} == {
        "exp_name",
        "tau",
        *(["anneal_tau"] if (script, preset) == (eapo_continuous, "tuned") else []),
    }


def test_a_given_flag_beats_the_task_and_the_preset():
    parse = eapo_continuous.parse_args
    args = parse(["--env-id", "Hopper-v4", "--entropy-gamma", "0", "--entropy-gae-lambda", "0"])
    assert (args.entropy_gamma, args.entropy_gae_lambda) == (0, 0)
    args = parse(["--learning-rate", "5e-5", "--no-anneal-lr", "--preset", "tuned"])
    assert (args.learning_rate, args.anneal_lr, args.squash) == (5e-5, False, True)


@over("eapo", "eapo_procgen", "ppo", "ppo_procgen")
def test_the_tuned_preset_trains(experiment, tmp_path):
    weights = checkpoint(experiment.train(tmp_path / "run", "--preset", "tuned"))["agent"]
    if "hidden.weight" in weights:  # twice 32 channels, averaged over space
        assert weights["hidden.weight"].shape == (256, 64)
    else:
        assert weights["squash.radius"].tolist() == [1, 1, 1]
        rates = [row["charts/learning_rate"] for row in rows(tmp_path / "run")]
        assert rates == pytest.approx([8e-4, 8e-4 * 2 / 3, 8e-4 / 3])


@pytest.mark.parametrize("typed", ["1e7", "10_000_000", "10,000,000", "1.0E7"])
def test_counts_as_people_type_them(typed):
    steps = EAPO.args("--total-timesteps", typed).total_timesteps
    assert steps == 10**7 and isinstance(steps, int)


@every_experiment
@pytest.mark.parametrize(
    "flag",
    [
        *("--gamma=-1", "--gamma=nan", "--gamma=1.5", "--num-envs=0", "--num-threads=-1"),
        *("--seed=1.5", "--seed=1,2,3", "--seed=1e30", "--total-timesteps=64,64"),
        *("--eval-episodes=1e9", "--num-envs=1e6", "--checkpoint-seconds=inf"),
        *("--env-kwargs=g=9", "--env-kwargs=[1]", "--env-kwargs=[]"),
    ],
)
def test_a_value_out_of_range_is_refused_by_name(experiment, flag, tmp_path):
    assert experiment.refusal(tmp_path / "run", flag).startswith(flag.replace("=", " ", 1))
    assert not (tmp_path / "run").exists()


def test_the_command_line_shows_a_refusal_in_one_line():
    result = run(EAPO.command("--actor-width", "1e6"))
    assert result.returncode == 1
    assert result.stderr == "error: --actor-width 1e6 is not a whole number from 1 to 32,768\n"


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("--anneal_lr=True --cuda False", (True, False)),
        ("--anneal-lr true --cuda=0", (True, False)),
        ("--anneal-lr --no-cuda", (True, False)),
        ("--preset tuned --anneal_lr=False --cuda True", (False, True)),
        ("--preset tuned --no-anneal-lr --cuda", (False, True)),
    ],
)
def test_switches_as_people_and_wandb_type_them(typed, expected):
    args = eapo_continuous.parse_args([*typed.split(), "--exp-name", "false"])
    assert (args.anneal_lr, args.job.cuda, args.exp_name) == (*expected, "false")


@on_policy
def test_a_horizon_cannot_shrink(experiment, tmp_path):
    assert "0.5 is not 1 or more" in experiment.refusal(tmp_path / "run", "--horizon-growth", 0.5)


@continuous
@pytest.mark.parametrize(
    ("env_id", "cause"),
    [
        ("HalfCheeta-v4", "HalfCheetah-v4"),
        ("CartPole-v1", "Discrete actions, which eapo_discrete.py takes"),
        ("toy_envs:Ragged-v0", "cannot flatten"),
        ("no_such_module:Task-v0", "no_such_module"),
        ("toy_envs:Peek-v0", "Peak"),
    ],
)
def test_an_unusable_task_is_refused_with_the_cause(experiment, env_id, cause, tmp_path):
    assert cause in experiment.refusal(tmp_path / "run", "--env-id", env_id)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("experiment", "flags", "cause"),
    [
        (EAPO, "--num-minibatches 3", "does not divide"),
        (EAPO, "--num-minibatches 16", "one sample"),
        (EAPO, "--num-steps 1e12", "--num-steps x --num-envs needs"),
        (EAPO, "--env-id toy_envs:TwoSteps-v0 --squash", "finite bounds"),
        (EAPO, "--env-id toy_envs:Peak-v0 --capture-video", "--capture-video"),
        (EAPO, "--evaluate", "config.json"),
        (EAPO, "--init-from absent", "absent has no readable"),
        (EAPO, "--deterministic", "needs --evaluate"),
        (EAPO, "--tau -1", "--tau -1 is not 0 or more"),
        (EAPO, "--env-id StarPilot", "eapo_procgen.py"),
        (EAPO, '--env-id CheetahRun-v1 --env-kwargs {"typo":1}', "typo"),
        (EAPO, '--env-id Pendulum-v1 --env-kwargs {"typo":1}', "typo"),
        (EAPO_PROCGEN, "--num-steps 1e9", "GB of"),
        (EAPO_PROCGEN, "--env-id starpilt", "Try: starpilot"),
        (EAPO_PROCGEN, "--env-id MazeEasy-v0 --distribution-mode hard", "contradicts"),
        (EAPO_PROCGEN, "--env-id bigfish --distribution-mode memory", "has no"),
        (DISCRETE, "--env-id Hopper-v4", "--action-bins 7, or use eapo_continuous.py"),
        (DISCRETE, "--env-id maze", "eapo_procgen.py"),
        (DISCRETE, "--action-bins 7", "already discrete"),
        (DISCRETE, "--env-id Hopper-v4 --action-bins 1", "2 or more"),
        (DISCRETE, "--env-id toy_envs:TwoSteps-v0 --action-bins 3", "finite action bounds"),
        (EAPO_PROCGEN, "--env-id CartPole-v1", "eapo_discrete.py"),
        (PPO, "--env-id maze --actor-width 256 --critic-width 512 --kl-limit 1", "does not apply"),
        (PPO, "--num-levels 500", "--num-levels does not apply"),
        (SAC, "--buffer-size 1e13", "--buffer-size needs"),
        (SAC, "--env-id toy_envs:TwoSteps-v0", "finite bounds"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(experiment, flags, cause, tmp_path):
    assert cause in experiment.refusal(tmp_path / "run", *flags.split())
    assert not (tmp_path / "run").exists()


@every_experiment
def test_an_unwritable_folder_is_refused(experiment, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot write the run folder" in experiment.refusal(tmp_path / "file" / "run")


@over("eapo", "eapo_procgen", "sac")
@pytest.mark.parametrize("damage", ["cut", "flipped", "deleted"])
def test_a_damaged_checkpoint_is_refused_and_nothing_is_lost(experiment, damage, tmp_path):
    path = experiment.train(tmp_path / "run") / "checkpoint.pt"
    data = path.read_bytes()
    weights = checkpoint(path.parent)["agent"]
    at = data.index(
        max(weights.values(), key=lambda x: x.numel()).contiguous().numpy().tobytes()[:16]
    )
    path.write_bytes(data[:at] if damage == "cut" else data[:at] + b"rot!" + data[at + 4 :])
    if damage == "deleted":
        path.unlink()
    before = contents(tmp_path)
    for flags in ["--total-timesteps", 96], ["--evaluate"]:
        assert "damaged" in experiment.refusal(path.parent, *flags)
    assert contents(tmp_path) == before


def test_a_missing_renderer_is_refused_with_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setattr(eapo_continuous, "LIBC", SimpleNamespace())
    assert "apt-get install libegl1" in EAPO.refusal(tmp_path / "run", "--capture-video")
    assert not (tmp_path / "run").exists()


def test_somebody_elses_folder_is_not_overwritten(tmp_path):
    folder = EAPO.train(tmp_path / "run")
    (tmp_path / "config.json").write_text('{"mine": 1}')
    before = contents(tmp_path)
    assert "written by eapo_continuous.py" in PPO.refusal(folder)
    assert "config.json" in EAPO.refusal(tmp_path)
    assert contents(tmp_path) == before


def test_a_module_in_the_working_folder_is_found(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "my_module.py").write_text(
        "import gymnasium, toy_envs\ngymnasium.register('Mine-v0', toy_envs.Peak)"
    )
    assert (
        EAPO.train(tmp_path / "run", "--env-id", "my_module:Mine-v0") / "checkpoint.pt"
    ).exists()
