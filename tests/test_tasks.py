"""Researchers' own tasks: any units, any observations, either back end."""

import json
import os
import signal
import subprocess
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_continuous as eapo
import toy_envs
from eapo_tools import policy
from support import EAPO, checkpoint, continuous, rows, same_weights, scores_only, wait_until


def aim(**options):
    return ["--env-id", "toy_envs:Aim-v0", "--env-kwargs", json.dumps(options)]


@pytest.mark.parametrize("squash", [False, True])
@continuous
def test_the_units_of_an_action_change_nothing(experiment, squash, tmp_path):
    flags = ["--num-evals", 1, *["--squash"] * (squash and "sac" not in experiment.script.__name__)]
    unit, *others = (
        experiment.train(tmp_path / str(high), *flags, *aim(low=low, high=high))
        for low, high in [(-1, 1), (-900, 900), (0, 6)]
    )
    for other in others:
        torch.testing.assert_close(checkpoint(other)["agent"], checkpoint(unit)["agent"])
        assert scores_only(rows(other)[-1]) == pytest.approx(scores_only(rows(unit)[-1]))


@pytest.mark.parametrize(
    ("options", "actions", "expected"),
    [
        ({"low": 0, "high": 6}, [[-3], [-0.5], [1]], [0, 1.5, 6]),
        ({"dtype": "int64"}, [[-0.6], [0.4], [0.6]], [-1, 0, 1]),
        ({"low": [0, 0.5], "high": [2, 0.5]}, [[0, -1]], [[1, 0.5]]),
        ({"low": [0, -3e38, 1], "high": [4, 3e38, np.inf]}, [[0, 7, -2]], [[2, 7, 1]]),
        ({"low": [[0], [0]], "high": [[2], [4]]}, [[1, 0]], [[[2], [2]]]),
    ],
)
def test_what_the_task_gets(options, actions, expected):
    envs = eapo.make_continuous_envs(EAPO.args(*aim(**options)), [0] * len(actions))
    envs.send(torch.tensor(actions))
    assert envs.sent.tolist() == expected
    agent = torch.nn.Module()
    agent.act = lambda *_: {"env_actions": torch.tensor(actions)}
    assert policy.Policy(agent, envs.task, False)(envs.obs).tolist() == expected


@continuous
def test_a_locked_joint_trains_with_tanh(experiment, tmp_path):
    flags = [*aim(low=[-1, 0.5], high=[1, 0.5]), "--num-evals", 1]
    flags += ["--squash"] * ("sac" not in experiment.script.__name__)
    assert rows(experiment.train(tmp_path / "run", *flags))[-1]["eval/episodic_length"] == 5


leaves = st.sampled_from(list(toy_envs.Nested.observation_space["extras"])) | st.builds(
    lambda shape: gym.spaces.Box(-1, 1, shape), st.sampled_from([(), (2,), (2, 3)])
)
nested = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(gym.spaces.Tuple)
        | st.dictionaries(st.sampled_from("abc"), inner, min_size=1).map(gym.spaces.Dict)
    ),
    max_leaves=5,
)


@given(nested)
def test_a_batch_flattens_as_gymnasium_flattens_each_observation(space):
    space.seed(0)
    samples = [space.sample() for _ in range(3)]
    empty = gym.vector.utils.create_empty_array(space, 3)
    batch = gym.vector.utils.concatenate(space, samples, empty)
    expected = np.array([gym.spaces.flatten(space, x) for x in samples])
    assert np.array_equal(eapo.flatten(space, batch), expected)
    assert np.array_equal(policy.flatten(space, batch), expected)


@continuous
@pytest.mark.parametrize(
    ("env_id", "size", "pooled"),
    [
        ("toy_envs:Nested-v0", 1 + 4 + 3 + 5 + 2, False),
        ("toy_envs:Camera-v0", 8 * 8 * 3, False),
        ("CheetahRun-v1", 8 + 9, True),
        ("FetchReach-v4", 10 + 3 + 3, True),
    ],
)
def test_any_observation_trains(experiment, env_id, size, pooled, tmp_path):
    if pooled and env_id not in eapo.envpool.list_all_envs():
        pytest.skip("this envpool lacks the task")
    flags = ["--env-id", env_id, "--num-evals", 1, "--eval-max-steps", 5]
    envs = experiment.script.make_continuous_envs(experiment.args(*flags), [0, 1])
    assert (envs.obs.shape, envs.task.pooled) == ((2, size), pooled)
    last = rows(experiment.train(tmp_path / "run", *flags))[-1]
    assert ("eval/success_rate" in last) == (env_id in ("toy_envs:Nested-v0", "FetchReach-v4"))


def test_the_success_rate_is_that_of_each_episodes_last_step(tmp_path):
    """Aiming at the middle is within 0.5 of half of the marks."""
    folder = EAPO.train(tmp_path / "run", *aim(), "--learning-rate", 0, "--num-envs", 16)
    scores = EAPO.evaluate(folder, "--deterministic", "--eval-episodes", 800)
    assert scores["eval/success_rate"] == pytest.approx(0.5, abs=0.05)
    assert scores["eval/episodic_return"] == pytest.approx(-5 / 3, abs=0.1)


@continuous
@pytest.mark.parametrize("dice", ["global", "reseeded"])
def test_the_seed_decides_a_task_that_uses_global_generators(experiment, dice, tmp_path):
    plain, watched = (
        experiment.train(tmp_path / str(n), *aim(dice=dice), "--num-evals", n) for n in (0, 3)
    )
    assert same_weights(plain, watched)


@continuous
@pytest.mark.parametrize(("envs", "evals", "most", "built"), [(1, 0, 1, 2), (4, 1, 8, 9)])
def test_few_environments_are_open_and_all_get_closed(
    experiment, envs, evals, most, built, tmp_path
):
    toy_envs.Aim.opened = toy_envs.Aim.open_now = toy_envs.Aim.most_open = 0
    flags = ["--num-envs", envs, "--num-evals", evals, "--eval-episodes", 30]
    experiment.train(tmp_path / "run", *aim(), *flags)
    assert (toy_envs.Aim.most_open, toy_envs.Aim.opened, toy_envs.Aim.open_now) == (most, built, 0)


def test_the_score_does_not_depend_on_how_many_episodes_play_at_once():
    scores = []
    for envs in 1, 3, 7:
        args = EAPO.args(*aim(), "--num-envs", envs, "--eval-episodes", 7)
        eapo.set_up_torch(args)
        task = eapo.probe_task(eapo.make_continuous_envs, args, "Box")
        agent = eapo.GaussianAgent(task, args)
        scores.append(eapo.Evaluator(agent, task, args, eval=eapo.make_continuous_envs).score(0))
    assert scores[0] == scores[1] == scores[2]


@continuous
@pytest.mark.parametrize("env_id", ["toy_envs:Aim-v0", "toy_envs:Nested-v0"])
def test_subprocesses_give_the_same_run(experiment, env_id, tmp_path):
    flags = ["--env-id", env_id, "--num-evals", 1]
    one, many = (experiment.train(tmp_path / f, *flags, f) for f in ("--no-cuda", "--async-envs"))
    assert same_weights(one, many) and scores_only(rows(one)[-1]) == scores_only(rows(many)[-1])


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_every_subprocess_saves_the_run(signum, tmp_path):
    command = EAPO.command(*aim(), "--async-envs", "--run-dir", "run", "--total-timesteps", 1e9)
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        log = tmp_path / "run" / "metrics.jsonl"
        wait_until(lambda: log.exists() and log.stat().st_size)
        os.killpg(process.pid, signum)
        output = process.stderr.read().decode()
    assert (process.returncode, output.count("saving"), "Traceback" in output) == (
        128 + signum,
        1,
        0,
    )
    assert checkpoint(log.parent)["progress"]["global_step"] == rows(log.parent)[-1]["global_step"]


@pytest.mark.parametrize(
    ("options", "pooled"), [({}, True), ({"max_episode_steps": 7}, True), ({"g": 0}, False)]
)
def test_options_reach_the_back_end_that_has_them(options, pooled):
    args = EAPO.args("--env-id", "Pendulum-v1", "--env-kwargs", json.dumps(options))
    envs = eapo.make_continuous_envs(args, [0])
    speed = envs.obs[0, 2]
    while not envs.scores:
        envs.send(torch.zeros(1, 1))
        envs.receive()
    assert (envs.task.pooled, envs.scores[0][1]) == (pooled, options.get("max_episode_steps", 200))
    assert (envs.obs[0, 2] == speed) == ("g" in options)


@continuous
@pytest.mark.parametrize("processes", ["--no-async-envs", "--async-envs"])
def test_a_task_that_the_user_registers_again_is_the_one_that_runs(
    experiment, processes, monkeypatch
):
    mine = gym.envs.registration.EnvSpec(
        "Pendulum-v1", gym.spec("Pendulum-v1").entry_point, max_episode_steps=50
    )
    monkeypatch.setitem(gym.registry, "Pendulum-v1", mine)
    folder = experiment.train(Path("run"), "--env-id", "Pendulum-v1", "--num-evals", 1, processes)
    assert rows(folder)[-1]["eval/episodic_length"] == 50


@continuous
def test_an_input_that_never_varied_has_no_effect(experiment, tmp_path):
    """envpool leaves Humanoid-v4's contact forces, the last 84 inputs, at 0. gymnasium does not."""
    trained = policy.load_policy(experiment.train(tmp_path / "run", "--env-id", "Humanoid-v4"))
    obs = eapo.make_continuous_envs(EAPO.args("--env-id", "Humanoid-v4"), [0]).obs
    contact, leaning = obs.clone(), obs.clone()
    contact[:, -84:], leaning[:, 0] = 500, 0
    assert torch.equal(trained(contact), trained(obs))
    assert not torch.equal(trained(leaning), trained(obs))


def test_a_constant_that_rounding_blurs_counts_as_never_varied():
    norm = eapo.ObservationNorm(2)
    for count in 7, 1000, 33:
        norm.update(torch.stack([torch.full((count,), 8.3223), torch.randn(count) * 1e-3], 1))
    assert norm(torch.tensor([50.0, 50.0])).tolist() == [0, 10]
