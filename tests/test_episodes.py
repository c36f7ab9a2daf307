"""Episode accounting, in training and in evaluation."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_continuous as eapo
from support import EAPO, PPO, build, collect, make_envs, over, rows
from toy_envs import scripted

plans = st.lists(
    st.lists(st.tuples(st.integers(1, 6), st.booleans()), min_size=1), min_size=1, max_size=4
)


def scripted_envs(*plans):
    return eapo.Envs(scripted(*plans), [0] * len(plans), scale=True)


def constant_policy(obs, deterministic):
    return {"env_actions": torch.zeros(len(obs), 1), "log_probs": torch.full((len(obs),), -0.5)}


def score(policy, envs, *flags):
    args = EAPO.args("--eval-episodes", len(envs.obs), *flags)
    evaluator = eapo.Evaluator(SimpleNamespace(act=policy), envs.task, args, x=lambda *_: envs)
    return {name.removeprefix("x/"): value for name, value in evaluator.score(0).items()}


def play(envs, steps):
    for _ in range(steps):
        envs.send(torch.zeros(len(envs.obs), 1))
        envs.receive()
    return envs


@given(plans, st.lists(st.integers(1, 10), min_size=1, max_size=4))
def test_each_episode_is_counted_once_with_its_own_score(plans, rollouts):
    envs, steps, scores = scripted_envs(*plans), sum(rollouts), []
    for length in rollouts:
        scores += play(envs, length).scores
        eapo.episode_metrics([envs])
    expected = []
    for plan in plans:
        clock = -1
        for number, (length, _) in enumerate(itertools.islice(itertools.cycle(plan), steps)):
            clock += 1 + length
            if clock <= steps:
                expected.append((10 * number * length + length * (length + 1) / 2, length))
    assert sorted(scores) == sorted(expected)
    metrics = eapo.episode_metrics([play(scripted_envs(p), steps) for p in plans])
    assert metrics["charts/episodes"] == len(expected)
    if expected:
        assert metrics["charts/episodic_return"] == pytest.approx(np.mean(expected, axis=0)[0])


@over("eapo", "eapo_procgen")
def test_two_pools_fill_the_batch_with_what_one_pool_would_have_seen(experiment):
    script, args = experiment.script, experiment.args("--num-envs", 32, "--num-steps", 20)
    args.job.bf16, seeds = False, list(range(32))
    agent, *_ = build(experiment, args)
    whole, *halves = (make_envs(script, args, s) for s in (seeds, seeds[:16], seeds[16:]))
    rollout = collect(script, halves, agent, args)
    for t in range(20):
        assert torch.equal(whole.obs, rollout.obs[t])
        new = agent(rollout.obs[t], rollout.actions[t])
        torch.testing.assert_close(rollout.log_probs[t], new["log_probs"])
        torch.testing.assert_close(rollout.values[t], new["values"])
        whole.send(rollout.actions[t])
        for name, x in whole.receive().items():
            assert np.array_equal(getattr(rollout, name)[t], x)
        torch.testing.assert_close(rollout.next_values[t], agent.values(agent.features(whole.obs)))


def test_an_episode_that_ends_with_the_rollout_bootstraps_from_its_final_observation():
    flags = ["--env-id", "toy_envs:TwoSteps-v0", "--num-envs", 1, "--num-steps", 4, "--no-bf16"]
    agent, *_ = build(EAPO, args := EAPO.args(*flags))
    pools = [scripted_envs([(4, True)])]
    targets = eapo.soft_advantages(collect(eapo, pools, agent, args), args)["targets"]
    final_value = agent.values(torch.tensor([[4.0, 1.0]]))[0, 0].item()
    assert targets[3, 0, 0] == pytest.approx(4 + 0.99 * final_value)
    assert collect(eapo, pools, agent, args).real[:, 0].tolist() == [False, True, True, True]


def test_envpool_has_the_filler_step_that_the_scripts_assume():
    *_, rollout = build(EAPO, EAPO.args("--num-steps", 200))
    fillers = ~rollout.real.numpy()
    assert fillers.sum() > 5
    assert np.array_equal(fillers[1:], rollout.terminated[:-1])
    assert np.array_equal(rollout.rewards == 0, fillers)


def test_evaluation_does_not_favour_short_episodes():
    scores = score(constant_policy, scripted_envs([(1, False)], [(100, True)]))
    assert scores == {
        "episodic_length": 50.5,
        "episodic_return": (1 + 5050) / 2,
        "trajectory_entropy": 25.25,
    }


def test_evaluation_on_a_shrinking_pool_equals_each_episode_played_alone():
    def policy(obs, deterministic):
        return {"env_actions": (1000 * obs[:, 5:8]).sin(), "log_probs": obs[:, 0]}

    def play_seeds(seeds):
        return list(score(policy, eapo.make_continuous_envs(EAPO.args(), seeds)).values())

    alone = np.array([play_seeds([seed]) for seed in range(6)])
    assert len(set(alone[:, 1])) > 2
    assert play_seeds(list(range(6))) == pytest.approx(alone.mean(0))


def test_evaluation_ends_on_a_task_that_never_does(capsys):
    scores = score(constant_policy, scripted_envs([(0, False)]), "--eval-max-steps", 7)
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
            eapo.make_continuous_envs(args, eapo.draw_seeds(seed, stream, step, 8)).obs.numpy()
        )
    assert len(np.unique(starts, axis=0)) == 64
