"""eapo_discrete.py: known optima, each kind of action, and MiniGrid."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_discrete as eapo
from eapo_tools.policy import load_policy
from support import DISCRETE, build, config, flat, make_agent, rows
from toy_envs import Table

SMALL = "--actor-width 32 --critic-width 32 --num-envs 16 --num-steps 64 --learning-rate 5e-3"


def soft_value_iteration(tau, entropy_gamma):
    """The fixed point of pi = softmax((Q + tau * gamma_H * V_H') / tau), [state, action].

    With gamma_H = 1 that is soft value iteration. With 0, future entropy counts for nothing.
    """
    value, entropy = np.zeros((2, 5))  # the last entry, NEXT's -1, is the end
    for _ in range(4):
        q, later = Table.PAY + value[Table.NEXT], entropy_gamma * entropy[Table.NEXT]
        pi = np.exp(q / tau + later)
        pi /= pi.sum(1, keepdims=True)
        value[:4], entropy[:4] = (pi * q).sum(1), (pi * (later - np.log(pi))).sum(1)
    return pi


@pytest.mark.parametrize("entropy_gamma", [1, 0])
def test_only_the_entropy_critic_reaches_the_soft_optimum(entropy_gamma):
    """The first action leads to the most choice later on. By hand, its Q is 0.5 log(6.55)."""
    optimum, weights = soft_value_iteration(0.5, 1), [6 + np.exp(-0.6), 1 + 2 / np.e**2, np.e**0.4]
    assert optimum[0] == pytest.approx(weights / np.sum(weights))
    flags = f"{SMALL} --env-id toy_envs:Table-v0 --tau 0.5 --no-anneal-tau --gamma 1"
    flags += " --total-timesteps 1e5"
    agent = load_policy(
        DISCRETE.train("run", *flags.split(), "--entropy-gamma", entropy_gamma)
    ).agent
    learnt = agent.policy(agent.features(torch.eye(4))).exp()[:, 0].numpy()
    assert learnt == pytest.approx(soft_value_iteration(0.5, entropy_gamma), abs=0.04)
    assert (abs(learnt - optimum).max() > 0.3) == (entropy_gamma == 0)


def test_each_dial_of_a_multidiscrete_action_is_learnt():
    flags = f"{SMALL} --env-id toy_envs:Dials-v0 --total-timesteps 1e4"
    policy = load_policy(DISCRETE.train("run", *flags.split()))
    assert policy(torch.zeros(1, 2)).tolist() == [[[1, 2], [9, 0]]]


@given(st.integers(0, 2**31))
def test_the_policy_is_a_product_of_categoricals(seed):
    torch.manual_seed(seed)
    agent = make_agent(eapo, DISCRETE.args("--env-id", "toy_envs:Dials-v0"))
    logits = agent.actor_head.bias.data.normal_(0, 3).view(4, 5)  # a zero input leaves only this
    parts = [
        torch.distributions.Categorical(logits=x[:n])
        for x, n in zip(logits, [2, 5, 3, 1], strict=True)
    ]
    step = agent.act(obs := torch.zeros(4000, 2))
    expected = sum(part.log_prob(a) for part, a in zip(parts, step["actions"].T, strict=True))
    new = agent(obs, step["actions"])
    for log_probs in step["log_probs"], new["log_probs"]:
        torch.testing.assert_close(log_probs, expected)
    torch.testing.assert_close(new["entropy"][0], sum(part.entropy() for part in parts))
    assert (step["actions"][:, 1].bincount(minlength=5) / 4000 - parts[1].probs).abs().max() < 0.04


def test_bins_are_evenly_spaced_over_the_bounds_and_the_best_is_learnt():
    """Peak-v0's bounds are 10 and 16, and its reward peaks at 12."""
    flags = f"{SMALL} --env-id toy_envs:Peak-v0 --action-bins 7".split()
    fresh = load_policy(DISCRETE.train("fresh", *flags, "--learning-rate", 0), sample=True)
    assert fresh(torch.zeros(500, 2)).unique().numpy() == pytest.approx(np.arange(10, 17))
    trained = load_policy(DISCRETE.train("run", *flags, "--total-timesteps", 3e4))
    assert trained(torch.zeros(1, 2)).item() == pytest.approx(12)


def test_an_entropy_bonus_makes_it_ppo(tmp_path):
    agent, _, rollout = build(DISCRETE, args := DISCRETE.args("--ent-coef", 0.3))
    loss, terms = eapo.loss_with_bonus(agent, flat(rollout), args)
    expected = terms["policy_loss"] + 0.5 * terms["value_loss"] - 0.3 * np.log(2)
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)
    task_only = eapo.gae(rollout, rollout.rewards, 0, args.gamma, args.gae_lambda)
    torch.testing.assert_close(rollout.advantages, task_only.float())
    assert DISCRETE.args("--ent-coef", 0).tau == 0 < DISCRETE.args("--ent-coef=0", "--tau=1").tau
    flags = f"{SMALL} --env-id toy_envs:Dials-v0 --total-timesteps 1e4".split()
    plain, paid = (DISCRETE.train(tmp_path / c, *flags, "--ent-coef", c) for c in ("0", "5"))
    assert rows(plain)[-1]["losses/entropy"] < 2.5 < 3.2 < rows(paid)[-1]["losses/entropy"]


def test_cells_are_one_hot_and_centred():
    cells = np.random.default_rng(0).integers([11, 6, 3], size=(49, 3))
    obs = torch.tensor([[0, 0, 1, 0, *cells.ravel()]], dtype=torch.float32)
    expected = [np.eye(n)[code] for cell in cells for n, code in zip([11, 6, 3], cell, strict=True)]
    encoder, other = eapo.OneHotCells(151), torch.zeros(3, 151)
    one_hot, others_one_hot = encoder(obs)[0], encoder(other)[0]
    assert one_hot.tolist() == [0, 0, 1, 0, *np.concatenate(expected)]
    for seen in obs, other:
        encoder.update(seen)
    torch.testing.assert_close(encoder(obs)[0], 0.75 * (one_hot - others_one_hot))


def test_minigrid_trains_in_either_back_end_and_plays_in_the_other(tmp_path):
    pytest.importorskip("minigrid")
    flags = f"{SMALL} --total-timesteps 2e4 --num-evals 1".split()
    pooled = DISCRETE.train(tmp_path / "a", *flags, "--env-id", "minigrid-empty-5x5-v0")
    assert config(pooled)["args"]["tau"] == 1e-4
    assert rows(pooled)[-1]["eval/episodic_return"] > 0.9
    own = "minigrid:MiniGrid-Empty-5x5-v0"
    assert DISCRETE.evaluate(pooled, "--env-id", own)["eval/episodic_return"] > 0.9
    assert config(DISCRETE.train(tmp_path / "b", "--env-id", own))["args"]["tau"] == 1e-4
    policy, envs = load_policy(pooled), gym.make_vec(own)
    obs, reward, ended, truncated = envs.reset(seed=0)[0], 0, False, False
    while not (ended or truncated):
        obs, reward, ended, truncated, _ = envs.step(policy(obs).numpy())
    assert reward > 0.9
