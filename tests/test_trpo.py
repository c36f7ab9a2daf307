"""eapo_trpo.py's policy step. test_learning.py has its closed-form optimum."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.utils import parameters_to_vector

import eapo_trpo as trpo
from support import TRPO, build, changed, rows


def weights(agent):
    return parameters_to_vector(trpo.policy_parameters(agent)).detach()


def in_double(agent, rollout):
    floats = {name: x.double() for name, x in vars(rollout).items() if x.is_floating_point()}
    return agent.double(), changed(rollout, **floats)


@given(st.integers(1, 8), st.integers(0, 999))
def test_conjugate_gradients_solve_a_system_and_then_stay_there(size, seed):
    root = torch.randn(size, size + 1, generator=torch.Generator().manual_seed(seed)).double()
    matrix, b = root @ root.T + 0.1 * torch.eye(size), root[:, 0]
    x = trpo.conjugate_gradients(matrix.mv, b, size + 20)
    torch.testing.assert_close(x, torch.linalg.solve(matrix, b))


@pytest.mark.parametrize("stride", [1, 4])
@pytest.mark.parametrize("squash", ["--squash", "--no-squash"])
def test_the_step_is_that_of_the_explicit_fisher_matrix(squash, stride):
    """A Gaussian's Fisher information is 1 / sigma^2 for its mean and 2 / sigma^2 for sigma."""
    flags = ["--actor-width", 3, "--num-steps", 64, "--cg-iterations", 80, "--max-kl", 0.02]
    agent, _, rollout = build(TRPO, args := TRPO.args(*flags, squash, "--fisher-stride", stride))
    agent, rollout = in_double(agent, rollout)
    parameters, real = trpo.policy_parameters(agent), rollout.real
    assert not real.all()

    def jacobian(outputs):
        rows = [torch.autograd.grad(y, parameters, retain_graph=True) for y in outputs.flatten()]
        return torch.stack([torch.cat([part.flatten() for part in row]) for row in rows])

    policy = agent.policy(agent.features(rollout.obs[::stride][real[::stride]]))
    sigma = policy.scale.detach().reshape(-1, 1)
    by_mean, by_sigma = jacobian(policy.loc) / sigma, jacobian(policy.scale) / sigma
    fisher = (by_mean.T @ by_mean + 2 * by_sigma.T @ by_sigma) / len(policy.loc)
    fisher += 0.1 * torch.eye(len(fisher))
    scores = jacobian(
        agent.log_prob(agent.policy(agent.features(rollout.obs)), rollout.actions)[real]
    )
    direction = torch.linalg.solve(
        fisher, scores.T @ (rollout.advantages[real] - rollout.advantages[real].mean())
    )
    expected = direction * (2 * 0.02 / (direction @ fisher @ direction)).sqrt()
    torch.testing.assert_close(trpo.natural_step(agent, rollout, args), expected, atol=1e-5, rtol=0)


@settings(max_examples=15)
@given(st.integers(0, 999), st.sampled_from([1e-3, 0.05, 1]), st.floats(1, 4))
def test_an_accepted_step_gains_within_the_bound(seed, bound, overshoot):
    args = TRPO.args("--seed", seed, "--max-kl", bound, "--num-steps", 32, "--backtracks", 20)
    agent, _, rollout = build(TRPO, args)
    before, step = copy.deepcopy(agent), overshoot * trpo.natural_step(agent, rollout, args)
    logged = trpo.line_search(agent, step, rollout, args)
    obs, actions, advantages = (
        x[rollout.real] for x in (rollout.obs, rollout.actions, rollout.advantages)
    )
    old, new = before(obs, actions), agent(obs, actions)
    p, q = old["policy"], new["policy"]
    kl = (q.scale / p.scale).log() + (p.scale**2 + (p.loc - q.loc) ** 2) / (2 * q.scale**2) - 0.5
    assert 0 < kl.sum(1).mean() <= bound + 1e-6
    assert logged["losses/approx_kl"] == pytest.approx(kl.sum(1).mean().item(), abs=1e-6)
    assert (new["log_probs"] - old["log_probs"]).exp() @ (advantages - advantages.mean()) > 0
    torch.testing.assert_close(weights(agent), weights(before) + logged["losses/step_share"] * step)


@pytest.mark.parametrize("factor", [-1, 1e4, float("nan")], ids=["downhill", "too far", "nan"])
def test_a_failed_search_restores_the_weights(factor):
    agent, _, rollout = build(TRPO, args := TRPO.args("--num-steps", 32))
    before, step = weights(agent), factor * trpo.natural_step(agent, rollout, args)
    logged = trpo.line_search(agent, step, rollout, args)
    assert torch.equal(weights(agent), before)
    assert logged["losses/step_share"] == logged["losses/approx_kl"] == 0


def test_equal_advantages_give_no_step():
    agent, _, rollout = build(TRPO, args := TRPO.args())
    rollout.advantages.zero_()
    assert not trpo.natural_step(agent, rollout, args).any()


def test_every_step_of_a_run_is_within_the_annealed_bound(tmp_path):
    flags = ["--num-steps", 64, "--total-timesteps", 1280, "--max-kl", 0.1]
    log = rows(TRPO.train(tmp_path / "run", *flags))
    assert [row["charts/max_kl"] for row in log] == pytest.approx(
        [0.01 * n for n in range(10, 0, -1)]
    )
    assert all(0 < row["losses/approx_kl"] <= row["charts/max_kl"] for row in log)


def test_a_temperature_of_zero_is_plain_trpo():
    _, _, rollout = build(TRPO, args := TRPO.args("--tau", 0))
    task_only = trpo.gae(rollout, rollout.rewards, 0, args.gamma, args.gae_lambda)
    torch.testing.assert_close(rollout.advantages, task_only.float())
