"""Whole runs reach known answers."""

import math

import gymnasium as gym
import numpy as np
import pytest
import torch

import toy_envs
from eapo_tools.policy import load_policy
from support import EAPO, SAC, TRPO, checkpoint, make_agent, over, rows

SMALL = "--actor-width 32 --critic-width 32 --num-envs 16 --num-steps 64 --update-epochs 4"


def trained_agent(experiment, folder, flags):
    agent = make_agent(experiment.script, experiment.args(*flags.split()))
    agent.load_state_dict(checkpoint(experiment.train(folder, *flags.split()))["agent"])
    return agent.requires_grad_(False)


@over("eapo", "trpo")
@pytest.mark.parametrize("tau", [0.2, 0.6])
def test_eapo_reaches_the_maximum_entropy_optimum(experiment, tau, tmp_path):
    """The best y has sigma = sqrt(tau / 2) e^-x, which leaves a soft value of const - tau x.

    So the best x is Gaussian with sigma = sqrt(tau / 2) and mean -tau / 2. An entropy bonus,
    which does not see future entropy, would leave that mean at 0.
    """
    flags = f"{SMALL} --env-id toy_envs:TwoSteps-v0 --tau {tau} --gamma 1 --entropy-gamma 1"
    flags += " --learning-rate 3e-3 --anneal-lr --total-timesteps 1e5 --no-squash --no-anneal-tau"
    flags += " --max-kl 0.004" * (experiment is TRPO)
    agent = trained_agent(experiment, tmp_path / "run", flags)
    policy = agent.policy(agent.features(torch.tensor([[0, 0], [1, -0.4], [1, 0.1]])))
    sigma = math.sqrt(tau / 2) * np.exp([0, 0.4, -0.1])
    assert policy.loc[:, 0].numpy() == pytest.approx([-tau / 2, 0, 0], abs=0.05)
    assert policy.scale[:, 0].numpy() == pytest.approx(sigma, rel=0.1)


@over("eapo", "ppo")
def test_it_balances_envpools_inverted_pendulum(experiment, tmp_path):
    flags = f"{SMALL} --env-id InvertedPendulum-v4 --learning-rate 2e-3 --total-timesteps 5e4"
    log = rows(
        experiment.train(tmp_path / "run", *flags.split(), "--num-evals=1", "--eval-episodes=10")
    )
    assert log[0]["charts/episodic_return"] < 30
    assert log[-1]["eval/episodic_return"] > 500


@over("eapo", "ppo")
def test_it_learns_within_bounds_that_exclude_zero(experiment, tmp_path):
    flags = f"{SMALL} --env-id toy_envs:Peak-v0 --learning-rate 2e-2 --total-timesteps 3e4"
    assert (
        rows(experiment.train(tmp_path / "run", *flags.split()))[-1]["charts/episodic_return"]
        > -0.3
    )


@pytest.mark.parametrize("scaled", [True, False])
def test_the_tuned_preset_learns_from_small_rewards_by_scaling_tau(scaled, tmp_path):
    """Uniform actions score -4 units."""
    flags = f"{SMALL} --env-id toy_envs:Peak-v0 --preset tuned --learning-rate 1e-2 --no-anneal-tau"
    more = ["--env-kwargs", '{"unit": 1e-3}', "--total-timesteps=3e4", f"--scale-tau={scaled}"]
    score = rows(EAPO.train(tmp_path / "run", *flags.split(), *more))[-1]["charts/episodic_return"]
    assert score / 1e-3 > -0.5 if scaled else score / 1e-3 < -3


@over("eapo_procgen", "ppo_procgen")
def test_the_cnn_learns_an_image_task(experiment, tmp_path, monkeypatch):
    def make_vector_env(args, seeds, **options):
        return gym.vector.SyncVectorEnv([toy_envs.Colours] * len(seeds))

    monkeypatch.setattr(experiment.script, "make_vector_env", make_vector_env)
    flags = "--num-envs 16 --num-steps 10 --total-timesteps 8000 --num-evals 1 --eval-episodes 50"
    log = rows(experiment.train(tmp_path / "run", *flags.split()))
    assert log[0]["charts/episodic_return"] < 2
    assert log[-1]["eval/episodic_return"] > 3.6


@pytest.mark.parametrize("alpha", [0.25, 0.75])
def test_sac_approaches_the_boltzmann_policy(alpha, tmp_path):
    flags = f"--env-id toy_envs:Peak-v0 --alpha {alpha} --no-autotune --learning-starts 500"
    flags += " --actor-width 32 --critic-width 64 --batch-size 128 --buffer-size 3000"
    flags += " --q-lr 5e-3 --policy-lr 1e-3 --total-timesteps 2000"
    samples = load_policy(SAC.train(tmp_path / "run", *flags.split()), True)(torch.zeros(20_000, 2))
    grid = np.linspace(10, 16, 2001)
    exact = np.exp(-((grid - 12) ** 2) / alpha).cumsum()
    learnt = np.searchsorted(np.sort(samples[:, 0]), grid) / len(samples)
    assert np.abs(learnt - exact / exact[-1]).max() < 0.08


def test_sac_swings_up_the_pendulum(tmp_path):
    flags = "--env-id Pendulum-v1 --actor-width 64 --critic-width 64 --batch-size 128 --gamma 0.98"
    flags += " --buffer-size 6000 --total-timesteps 6000 --learning-starts 1000 --polyak 0.02"
    flags += " --q-lr 2e-3 --policy-lr 2e-3 --num-evals 1 --eval-episodes 20"
    log = rows(SAC.train(tmp_path / "run", *flags.split()))
    assert log[0]["charts/episodic_return"] < -800
    assert log[-1]["eval/episodic_return"] > -300
