"""Using a trained policy: load_policy, --evaluate, --init-from and --keep-checkpoints."""

import re
import shutil
from unittest import mock

import envpool
import gymnasium as gym
import numpy as np
import pytest
import torch

from eapo_tools.policy import load_policy
from support import (
    EAPO,
    EAPO_PROCGEN,
    SAC,
    TRPO,
    checkpoint,
    config,
    contents,
    continuous,
    edited_copy,
    every_experiment,
    rows,
    scores_only,
)


def test_a_policy_trained_in_envpool_plays_in_plain_gymnasium(tmp_path):
    """The task's bounds are -3 and 3, and its observations need their normalisation."""
    pytest.importorskip("mujoco")
    flags = "--env-id InvertedPendulum-v5 --actor-width 32 --critic-width 32 --num-envs 16"
    flags += " --num-steps 64 --update-epochs 4 --learning-rate 2e-3 --total-timesteps 5e4"
    policy, env = load_policy(EAPO.train("run", *flags.split())), gym.make("InvertedPendulum-v5")
    obs, total, ended = env.reset(seed=0)[0], 0, False
    while not ended:
        obs, reward, *flags, _ = env.step(policy(obs[None])[0].numpy())
        total, ended = total + reward, any(flags)
    assert total == 1000


@every_experiment
def test_a_policy_needs_no_simulator_and_exports(experiment, tmp_path, monkeypatch):
    before = contents(folder := experiment.train(tmp_path / "run"))
    monkeypatch.delattr(envpool, "make_gymnasium")
    monkeypatch.delattr(gym, "make")
    policy, sampling = load_policy(folder), load_policy(folder, sample=True)
    policy.observation_space.seed(0)
    obs = torch.tensor(np.stack([policy.observation_space.sample() for _ in range(50)]))
    exported = torch.export.export(
        policy, (obs[:2],), dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}]
    )
    assert torch.equal(policy(obs), policy(obs)) and not torch.equal(sampling(obs), sampling(obs))
    torch.testing.assert_close(exported.module()(obs), policy(obs))
    assert all(policy.action_space.contains(action) for action in sampling(obs).numpy())
    assert contents(folder) == before


@continuous
def test_deterministic_evaluation_plays_what_load_policy_does(experiment, tmp_path):
    flags = ["--env-id", "toy_envs:Nested-v0", "--env-kwargs", '{"low": [0], "high": [6]}']
    folder = experiment.train(tmp_path / "run", *flags, "--eval-episodes", 1)
    scores = experiment.evaluate(folder, "--deterministic")
    policy, env = load_policy(folder), gym.make_vec("toy_envs:Nested-v0", 1, low=[0], high=[6])
    env.reset(seed=experiment.script.draw_seeds(1, "eval", scores["global_step"], 2)[1])
    obs, total = env.reset()[0], 0
    for _ in range(5):
        obs, reward, *_ = env.step(policy(obs).numpy())
        total += reward[0]
    assert scores["eval/episodic_return"] == pytest.approx(total)
    assert "eval/trajectory_entropy" not in scores


def test_the_policy_of_an_edited_script_is_that_scripts(tmp_path):
    lazy = edited_copy(
        EAPO, "lazy", ("policy.loc if deterministic", "0 * policy.loc if deterministic")
    )
    assert not load_policy(lazy.train(tmp_path / "run"))(torch.randn(3, 11)).any()


def test_an_observation_without_its_batch_dimension_is_refused(tmp_path):
    with pytest.raises(ValueError, match="a batch of observations"):
        load_policy(EAPO.train(tmp_path / "run"))(torch.zeros(11))


@continuous
def test_evaluation_on_a_changed_task(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", "--env-id", "toy_envs:Aim-v0")
    before, usual = contents(folder), experiment.evaluate(folder)["eval/episodic_return"]
    for flags, gain in (["--env-kwargs", '{"pay": 2}'], 10), (["--env-id", "Aim-v0"], 0):
        score = experiment.evaluate(folder, *flags)["eval/episodic_return"]
        assert score == pytest.approx(usual + gain)
    with pytest.raises(experiment.script.RunError, match="does not fit"):
        experiment.evaluate(folder, "--env-id", "Hopper-v4")
    assert contents(folder) == before


def test_evaluation_on_another_game_and_mode(tmp_path):
    folder = EAPO_PROCGEN.train(tmp_path / "run")
    other = EAPO_PROCGEN.evaluate(folder, "--env-id", "maze", "--distribution-mode", "hard")
    assert other != EAPO_PROCGEN.evaluate(folder)


@every_experiment
def test_each_kept_checkpoint_is_the_policy_that_was_scored(experiment, tmp_path, monkeypatch):
    monkeypatch.setattr(SAC.script, "STEPS_PER_ROW", 16)
    bonus = ["--tau", 0.1]  # so short a run may see no reward
    folder = experiment.train(tmp_path / "run", "--keep-checkpoints", "--num-evals", 3, *bonus)
    scored = [scores_only(row) for row in rows(folder) if "eval/episodic_return" in row]
    kept = [folder / "checkpoints" / f"step-{row['global_step']}.pt" for row in scored]
    assert len(kept) == 3 and set(kept) == set((folder / "checkpoints").iterdir())
    assert [experiment.evaluate(path) for path in kept] == scored
    first, last = (load_policy(path).agent.state_dict() for path in (kept[0], folder))
    assert not all(torch.equal(first[name], last[name]) for name in first)


@every_experiment
def test_a_new_run_starts_from_anothers_weights(experiment, tmp_path, monkeypatch):
    old = experiment.train(tmp_path / "old", "--keep-checkpoints", "--num-evals", 1)
    (kept,) = (old / "checkpoints").iterdir()
    with monkeypatch.context() as patch:
        patch.setattr(experiment.script.Run, "keep_training", lambda self: False)
        for name, source in ("a", old), ("b", kept):
            new = experiment.train(
                tmp_path / name, "--init-from", source, "--gamma", 0.5, "--seed", 9
            )
            torch.testing.assert_close(checkpoint(new)["agent"], checkpoint(old)["agent"])
            assert checkpoint(new)["progress"]["global_step"] == 0
    shutil.rmtree(old)  # a resume does not need it
    assert config(experiment.train(new))["args"]["init_from"] == str(kept)


def test_starting_from_another_run_needs_only_the_shapes_to_fit(tmp_path):
    old = EAPO.train(tmp_path / "old")
    new = EAPO.train(tmp_path / "new", "--init-from", old, "--squash", "--env-id", "Hopper-v5")
    assert checkpoint(new)["agent"]["obs_norm.count"] == 96
    assert "size mismatch" in EAPO.refusal("wide", "--init-from", old, "--actor-width", 9)
    assert not (tmp_path / "wide").exists()


@pytest.mark.parametrize(
    ("experiment", "network"),
    [
        (EAPO, "--actor-width 5 --critic-width 7 --critic-norm --squash --no-scale-actions"),
        (TRPO, "--actor-width 5 --no-squash"),
        (EAPO_PROCGEN, "--width-multiplier 2 --average-pool"),
    ],
)
def test_a_new_run_acts_like_its_parent_without_being_told_the_network(
    experiment, network, tmp_path
):
    old = experiment.train(tmp_path / "old", *network.split())
    untold = experiment._replace(flags=re.sub(r"--\w+-width 8", "", experiment.flags))
    with mock.patch.object(experiment.script.Run, "keep_training", return_value=False):
        new = untold.train(tmp_path / "new", "--init-from", old)
    parent, child = load_policy(old), load_policy(new)
    obs = np.stack([parent.observation_space.sample() for _ in range(4)])
    assert torch.equal(child(obs), parent(obs))


def test_a_fixed_temperature_beats_the_one_that_comes_with_the_weights(tmp_path):
    flags = ["--init-from", SAC.train(tmp_path / "old"), "--no-autotune", "--alpha", 3]
    assert rows(SAC.train(tmp_path / "new", *flags))[-1]["losses/alpha"] == pytest.approx(3)
