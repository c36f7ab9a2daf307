"""The advantages are the paper's: Eq. 15, Eq. 17 and Theorem 1."""

import itertools
from typing import NamedTuple

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_continuous
import ppo_baseline
from eapo_continuous import Args, Batch, scheduled

fractions = st.sampled_from([0.0, 1.0]) | st.floats(0, 1)
seeds = st.integers(0, 2**32)


class Rollout(NamedTuple):
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    log_probs: np.ndarray
    values: np.ndarray  # with one more step than the others


def soft_advantages(rollout, args, function=eapo_continuous.soft_advantages):
    batch = Batch(**{name: torch.tensor(x) for name, x in rollout._asdict().items()})
    batch.values, batch.next_values = batch.values[:-1], batch.values[1:]
    result = function(batch, args)
    return result["advantages"].numpy(), result["targets"].numpy()


def random_rollout(seed):
    """Terminations and time-outs at random, each followed by a filler step."""
    rng = np.random.default_rng(seed)
    steps, envs = rng.integers(1, 12), rng.integers(1, 4)
    terminated, truncated, real = np.zeros((3, steps, envs), bool)
    ended = rng.random(envs) < 0.3
    for t in range(steps):
        real[t], draw = ~ended, rng.random(envs)
        terminated[t], truncated[t] = real[t] & (draw < 0.2), real[t] & (draw > 0.8)
        ended = terminated[t] | truncated[t]
    rewards, log_probs = rng.normal(size=(2, steps, envs))
    values = rng.normal(size=(steps + 1, envs, 2))
    return Rollout(rewards * real, terminated, truncated, log_probs, values), real


def brute_force(rollout, rewards, values, gamma, lam, start, env):
    total = 0.0
    for t in range(start, len(rewards)):
        future = 0 if rollout.terminated[t, env] else values[t + 1, env]
        total += (gamma * lam) ** (t - start) * (rewards[t, env] + gamma * future - values[t, env])
        if rollout.terminated[t, env] or rollout.truncated[t, env]:
            break
    return total


@given(seeds, fractions, fractions, fractions, fractions, st.floats(0, 3))
def test_both_gaes_equal_the_brute_force_sum(seed, gamma, lam, gamma_h, lam_h, tau):
    rollout, real = random_rollout(seed)
    args = Args(
        tau=tau, gamma=gamma, gae_lambda=lam, entropy_gamma=gamma_h, entropy_gae_lambda=lam_h
    )
    soft, targets = soft_advantages(rollout, args)
    for t, n in np.argwhere(real):
        a_v = brute_force(rollout, rollout.rewards, rollout.values[..., 0], gamma, lam, t, n)
        a_h = brute_force(rollout, -rollout.log_probs, rollout.values[..., 1], gamma_h, lam_h, t, n)
        assert soft[t, n] == pytest.approx(a_v + tau * a_h)
        assert targets[t, n] == pytest.approx(rollout.values[t, n] + [a_v, a_h])


@given(seeds, fractions, fractions, st.floats(0, 3))
def test_equal_discounts_give_one_gae_on_the_augmented_reward(seed, gamma, lam, tau):
    rollout, real = random_rollout(seed)
    shared = {"tau": tau, "gamma": gamma, "gae_lambda": lam}
    soft, _ = soft_advantages(rollout, Args(**shared, entropy_gamma=gamma, entropy_gae_lambda=lam))
    rewards, values = rollout.rewards - tau * rollout.log_probs, rollout.values @ [1, tau]
    one_critic = rollout._replace(values=values[..., None])
    baseline, _ = soft_advantages(
        one_critic, ppo_baseline.Args(**shared), ppo_baseline.ppo_advantages
    )
    for t, n in np.argwhere(real):
        expected = brute_force(rollout, rewards, values, gamma, lam, t, n)
        assert [soft[t, n], baseline[t, n]] == pytest.approx([expected, expected])


@pytest.mark.parametrize(("times_out", "expected"), [(True, [10, 7]), (False, [1, 2])])
def test_a_time_out_bootstraps_and_a_termination_does_not(times_out, expected):
    flag, values = np.array([[times_out]]), np.array([[[3.0, 4.0]], [[10.0, 10.0]]])
    rollout = Rollout(np.array([[1.0]]), ~flag, flag, np.array([[-2.0]]), values)
    _, targets = soft_advantages(rollout, Args(gamma=0.9, entropy_gamma=0.5))
    assert targets[0, 0] == pytest.approx(expected)


@given(seeds)
def test_nothing_after_an_episode_moves_its_advantages(seed):
    rollout, _ = random_rollout(seed)
    before, _ = soft_advantages(rollout, Args())
    for t, n in np.argwhere(rollout.terminated | rollout.truncated):
        changed = Rollout(*(x.copy() for x in rollout))
        changed.rewards[t + 1 :, n] += 100
        changed.log_probs[t + 1 :, n] -= 100
        changed.values[t + 1 + rollout.truncated[t, n] :, n] += 100
        assert soft_advantages(changed, Args())[0][: t + 1, n] == pytest.approx(before[: t + 1, n])


@pytest.mark.parametrize(("gamma", "gamma_h"), [(1, 1), (0.9, 0.9), (0.9, 0.5), (0.7, 0)])
@pytest.mark.parametrize(("lam", "lam_h"), [(0.95, 0.3), (0, 1)])
def test_theorem_1_on_every_trajectory_of_a_tabular_mdp(gamma, gamma_h, lam, lam_h):
    """Eq. 6 is differentiated exactly, by backward induction and autograd.

    Eq. 14 leaves the discounting of states implicit. Written out, step t weighs gamma^t in the
    return's part of the advantage and gamma_H^t in the entropy's part.
    """
    horizon, tau, rng = 3, 0.7, np.random.default_rng(0)
    moves, rewards = rng.dirichlet([1, 1, 1], (3, 2)), rng.normal(size=(3, 2))
    logits = torch.tensor(rng.normal(size=(3, 2)), requires_grad=True)
    log_pi = logits.log_softmax(-1)
    tables = [torch.zeros(3, 2, dtype=torch.float64)]  # [time][state, critic]
    for _ in range(horizon):
        future = torch.tensor(moves) @ tables[0] * torch.tensor([gamma, gamma_h], dtype=float)
        q = torch.stack([torch.tensor(rewards), -log_pi], -1) + future
        tables.insert(0, (log_pi.exp()[..., None] * q).sum(1))
    (exact,) = torch.autograd.grad(
        tables[0][0, 0] + tau * tables[0][0, 1], logits, retain_graph=True
    )

    paths = np.array(list(itertools.product(*[range(2), range(3)] * horizon))).T
    actions, states = paths[0::2], np.vstack([np.zeros_like(paths[:1]), paths[1::2]])
    log_probs = log_pi[states[:-1], actions]
    chance = log_probs.detach().numpy().sum(0)
    chance = np.exp(chance) * moves[states[:-1], actions, states[1:]].prod(0)
    times = np.arange(horizon)[:, None]
    last = np.broadcast_to(times == horizon - 1, actions.shape)
    values = np.stack([table.detach().numpy()[s] for table, s in zip(tables, states, strict=True)])
    rollout = Rollout(
        rewards[states[:-1], actions], last, last & False, log_probs.detach().numpy(), values
    )
    shared = {
        "gamma": gamma,
        "gae_lambda": lam,
        "entropy_gamma": gamma_h,
        "entropy_gae_lambda": lam_h,
    }
    soft, plain = (soft_advantages(rollout, Args(tau=t, **shared))[0] for t in (tau, 0))
    weighted = gamma**times * plain + gamma_h**times * (soft - plain)
    (estimate,) = torch.autograd.grad((log_probs * torch.tensor(chance * weighted)).sum(), logits)
    assert chance.sum() == pytest.approx(1)
    assert exact.abs().max() > 0.05
    torch.testing.assert_close(estimate, exact, atol=1e-6, rtol=0)  # advantages are float32


@given(fractions, fractions, st.floats(1, 1000), st.integers(0, 999))
def test_schedules_stay_in_range_and_are_off_by_default(tau, gamma, growth, step):
    args = Args(total_timesteps=1000, tau=tau, gamma=gamma)
    constant = {"learning_rate": 5e-5, "tau": tau, "gamma": gamma}
    assert scheduled(args, step) == constant
    args.anneal_lr, args.anneal_tau, args.horizon_growth = True, True, growth
    first, now, later, last = (scheduled(args, s) for s in (0, step, step + 1, 1000))
    assert first == constant
    assert now["learning_rate"] == pytest.approx(5e-8 * (1000 - step))
    assert tau >= now["tau"] >= later["tau"] >= last["tau"] == 0
    assert gamma <= now["gamma"] <= later["gamma"] <= last["gamma"] <= 1
    assert (1 - last["gamma"]) * growth == pytest.approx(1 - gamma, abs=1e-9)


@given(st.sampled_from([0.0, 1e-3, 0.1, 0.2, 50.0]), st.floats(0, 3))
def test_scale_tau_follows_the_size_of_small_rewards(unit, tau):
    """One-step episodes pay 1 and -7 units, a root mean square of 5. The third is a filler."""
    ends, entropy = torch.ones(1, 3, dtype=torch.bool), torch.tensor([[2.0, -3.0, 0.0]])
    rollout = Batch(terminated=ends, truncated=~ends, real=torch.tensor([[True, True, False]]))
    rollout.rewards, rollout.log_probs = torch.tensor([[unit, -7 * unit, 99.0]]), -entropy
    rollout.values = rollout.next_values = torch.zeros(1, 3, 2)
    result = eapo_continuous.soft_advantages(rollout, Args(tau=tau, scale_tau=True))
    factor = {0: 1e-4, 1e-3: 5e-3, 0.1: 0.5, 0.2: 1, 50: 1}[unit]
    torch.testing.assert_close(result["advantages"], rollout.rewards + tau * factor * entropy)
    assert torch.equal(result["targets"][..., 1], entropy)
