"""Episode accounting, in training and in evaluation."""

import dataclasses
import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_continuous as eapo
from support import EAPO, PPO, build, over, rows
from toy_envs import scripted

plans = st.lists(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1), min_size=1, max_size=4
)


def constant_policy(obs):
    return obs, torch.zeros(len(obs), 1), torch.full((len(obs),), -0.5)


def play(episodes, steps):
    for _ in range(steps):
        episodes.send(np.zeros((len(episodes.obs), 1)))
        episodes.receive()
    return episodes


@given(plans, st.lists(st.integers(1, 10), min_size=1, max_size=4))
def test_each_episode_is_counted_once_with_its_own_score(plans, rollouts):
    episodes, steps = eapo.Episodes(scripted(*plans)), sum(rollouts)
    scores = [tuple(score) for length in rollouts for score in play(episodes, length).score()]
    expected = []
    for plan in plans:
        clock = -1
        for number, (length, _) in enumerate(itertools.islice(itertools.cycle(plan), steps)):
            clock += 1 + length
            if clock <= steps:
                expected.append((10 * number * length + length * (length + 1) / 2, length))
    assert sorted(scores) == sorted(expected)
    metrics = eapo.episode_metrics(*(play(eapo.Episodes(scripted(p)), steps) for p in plans))
    assert metrics["charts/episodes"] == len(expected)
    if expected:
        assert metrics["charts/episodic_return"] == pytest.approx(np.mean(expected, axis=0)[0])


@over("eapo", "eapo_procgen")
def test_two_pools_fill_the_batch_with_what_one_pool_would_have_seen(experiment):
    script, args = experiment.script, experiment.args("--num-envs", 32, "--num-steps", 20)
    args.bf16 = False
    agent, _, batch, _ = build(experiment, args)
    make_envs = script.make_continuous_envs if experiment is EAPO else script.make_procgen_envs
    (whole,) = script.start_pools(make_envs, 0, args)
    halves = script.start_pools(make_envs, 0, dataclasses.replace(args, cuda=True))
    assert [len(pool.obs) for pool in halves] == [16, 16]
    rollout = script.collect_rollout(halves, agent, script.make_actor(agent.act, args), batch)
    for t in range(20):
        assert torch.equal(script.as_tensor(whole.obs), batch.obs[t])
        log_probs, _, values = agent(batch.obs[t], batch.actions[t])
        torch.testing.assert_close([batch.log_probs[t], batch.values[t]], [log_probs, values])
        whole.send(batch.actions[t].numpy())
        stored = [*(field[t] for field in rollout[:3]), batch.real[t]]
        assert np.array_equal(whole.receive(), stored)
    last_values = agent.values(agent.features(script.as_tensor(whole.obs)))
    torch.testing.assert_close(torch.from_numpy(rollout.values[-1]), last_values)


def test_an_episode_that_ends_with_the_rollout_bootstraps_from_its_final_observation():
    args = EAPO.args("--env-id", "toy_envs:TwoSteps-v0", "--num-envs", 1, "--num-steps", 4)
    agent, _, batch, _ = build(EAPO, args)
    episodes, act = eapo.Episodes(scripted([(4, True)])), eapo.make_actor(agent.act, args)
    _, targets = eapo.soft_advantages(eapo.collect_rollout([episodes], agent, act, batch), args)
    final_value = agent.values(torch.tensor([[4.0, 1.0]]))[0, 0].item()
    assert targets[3, 0, 0] == pytest.approx(4 + 0.99 * final_value)
    eapo.collect_rollout([episodes], agent, act, batch)
    assert batch.real[:, 0].tolist() == [False, True, True, True]


def test_envpool_has_the_filler_step_that_the_scripts_assume():
    *_, batch, rollout = build(EAPO, EAPO.args("--num-steps", 200))
    fillers = ~batch.real.numpy()
    assert fillers.sum() > 5
    assert np.array_equal(fillers[1:], rollout.terminated[:-1])
    assert np.array_equal(rollout.rewards == 0, fillers)


def test_evaluation_does_not_favour_short_episodes():
    envs = scripted([(1, False)], [(100, True)])
    scores = eapo.play_episodes(constant_policy, envs, EAPO.args(), lambda: None)
    assert scores == {
        "episodic_length": 50.5,
        "episodic_return": (1 + 5050) / 2,
        "trajectory_entropy": 25.25,
    }


def test_evaluation_on_a_shrinking_pool_equals_each_episode_played_alone():
    args = EAPO.args()

    def policy(obs):
        return obs, (1000 * obs[:, 5:8]).sin(), obs[:, 0]

    def score(seeds):
        envs = eapo.make_continuous_envs(args, seeds)
        return list(eapo.play_episodes(policy, envs, args, lambda: None).values())

    alone = np.array([score([seed]) for seed in range(6)])
    assert len(set(alone[:, 1])) > 2
    assert score(list(range(6))) == pytest.approx(alone.mean(0))


def test_evaluation_ends_on_a_task_that_never_does(capsys):
    args = EAPO.args("--eval-max-steps", 7)
    scores = eapo.play_episodes(constant_policy, scripted([(0, False)]), args, lambda: None)
    assert scores["episodic_length"] == 7
    assert "cut 1 episodes short" in capsys.readouterr().err


def test_logged_returns_leave_out_the_entropy_reward(tmp_path):
    flags = ["--env-id", "InvertedPendulum-v4", "--tau", 5, "--num-steps", 64, "--num-evals", 1]
    training, evaluation = rows(PPO.train(tmp_path / "run", *flags))  # each step pays exactly 1
    assert training["charts/episodic_return"] == training["charts/episodic_length"]
    assert evaluation["eval/episodic_return"] == evaluation["eval/episodic_length"]


@pytest.mark.parametrize("env_id", ["Hopper-v4", "gymnasium:Pendulum-v1"])
def test_no_two_runs_purposes_or_resumes_share_a_stream(env_id):
    args, starts = EAPO.args("--env-id", env_id), []
    for seed, stream, step in itertools.product([1, 2], ["train", "eval"], [0, 1]):
        starts.extend(
            eapo.make_continuous_envs(args, eapo.draw_seeds(seed, stream, step, 8)).reset()[0]
        )
    assert len(np.unique(starts, axis=0)) == 64
