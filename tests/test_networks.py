"""PopArt, observation statistics and the policies' densities."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions

import eapo_continuous as eapo
from support import EAPO, EAPO_PROCGEN, build, flat, make_agent, over


@given(st.integers(0, 2**32), st.floats(0.01, 1), st.sampled_from([0, 1000, -1000]))
def test_popart_tracks_the_moments_and_keeps_its_predictions(seed, beta, shift):
    torch.manual_seed(seed)
    head, features = eapo.PopArt(5, 2, beta), torch.randn(7, 5)
    head.linear.reset_parameters()
    before, first, second = head(features), 0, 0
    for offset in 0, shift, shift:
        targets = torch.randn(64, 2) * torch.tensor([3.0, 0.5]) + offset
        head.update(targets)
        first = (1 - beta) * first + beta * targets.double().mean(0)
        second = (1 - beta) * second + beta * targets.double().square().mean(0)
        torch.testing.assert_close(head.mean.double(), first, rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(head.std.double(), (second - first**2).sqrt(), rtol=1e-3, atol=0)
        torch.testing.assert_close(head(features), before, rtol=0, atol=1e-3)


@pytest.mark.parametrize("constant", [0.0, 1000.0])
def test_popart_stays_finite_on_constant_targets(constant):
    head, features = eapo.PopArt(5, 2, 0.5), torch.randn(7, 5)
    head.linear.reset_parameters()
    before = head(features)
    for count in [4] * 200 + [1, 0]:
        head.update(torch.full((count, 2), constant))
    torch.testing.assert_close(head(features), before, rtol=0, atol=0.02)


@given(st.lists(st.integers(1, 20), min_size=2, max_size=6))
def test_observation_statistics_are_those_of_all_the_data(sizes):
    rng, norm = np.random.default_rng(sizes), eapo.ObservationNorm(3)
    chunks = [rng.normal(5 * i, [1, 10, 100], (size, 3)) for i, size in enumerate(sizes)]
    for chunk in chunks:
        norm.update(torch.tensor(chunk, dtype=torch.float32))
    data = np.concatenate(chunks)
    probes = data.mean(0) + data.std(0) * np.array([[-50], [2], [50]])
    expected = np.repeat([[-10], [2], [10]], 3, axis=1)
    assert norm(torch.tensor(probes)).numpy() == pytest.approx(expected, rel=1e-3)


def test_the_mujoco_networks_are_the_papers():
    args = eapo.parse_args(["--env-id", "Ant-v4", "--no-cuda"])
    agent = make_agent(eapo, args)
    shapes = [tuple(p.shape) for p in agent.parameters() if p.ndim == 2]
    assert shapes == [(256, 27), (256, 256), (16, 256), (512, 27), (512, 512), (2, 512)]
    assert not agent.values(torch.randn(100, 27)).any()
    policy = agent.policy(torch.randn(100, 27))
    assert policy.scale.detach().numpy() == pytest.approx(1 / math.e, rel=0.05)
    assert policy.scale.std(0).min() > 0
    assert policy.loc.abs().max() < 0.05


@over("eapo", "trpo", "ppo")
def test_critic_norm_makes_the_critic_alone_blind_to_the_scale_of_its_input(experiment):
    """The biases start at zero, so without the norm each network is homogeneous."""
    agent, x = make_agent(experiment.script, experiment.args("--critic-norm")), torch.randn(5, 11)
    torch.testing.assert_close(agent.critic(9 * x), agent.critic(x), atol=1e-3, rtol=1e-3)
    torch.testing.assert_close(agent.actor(9 * x), 9 * agent.actor(x))
    assert agent.critic(x).norm() > 1


def test_the_impala_network_has_its_published_size():
    agent, *_ = build(EAPO_PROCGEN, EAPO_PROCGEN.args())
    convolutions = [(3, 16), *[(16, 16)] * 4, (16, 32), *[(32, 32)] * 9]
    expected = sum(9 * i * o + o for i, o in convolutions) + 2049 * 256 + 257 * (15 + 2)
    assert sum(p.numel() for p in agent.parameters()) == expected


@pytest.mark.parametrize("raw", [-200.0, 200.0])
@pytest.mark.parametrize("flags", [[], ["--squash"]])
def test_extreme_sigma_keeps_the_loss_and_gradients_finite(raw, flags):
    args = EAPO.args(*flags)
    agent, loss_fn, batch = build(EAPO, args)
    agent.actor_head.bias.data[3:] = raw
    loss, terms = loss_fn(agent, flat(batch), args)
    loss.backward()
    assert all(x.isfinite().all() for x in [*terms.values(), *(p.grad for p in agent.parameters())])


def test_the_squashed_density_and_entropy_are_those_of_the_action_taken():
    args = EAPO.args("--squash", "--env-id", "toy_envs:Peak-v0", "--no-scale-actions")
    agent, *_ = build(EAPO, args)
    agent.actor_head.bias.data[:] = torch.tensor([0.6, 0.0])
    obs = torch.zeros(100_000, 2)
    step = agent.act(obs)
    taken, log_prob, stored = step["env_actions"], step["log_probs"], step["actions"]
    onto_bounds = [distributions.TanhTransform(), distributions.AffineTransform(13, 3)]
    reference = distributions.TransformedDistribution(agent.policy(obs), onto_bounds)
    torch.testing.assert_close(log_prob, reference.log_prob(taken)[:, 0], atol=5e-3, rtol=0)

    entropies = agent(obs, stored.detach())["entropy"].mean(), -log_prob.mean()
    assert entropies[0].item() == pytest.approx(entropies[1].item(), abs=0.01)
    ours, pathwise = (torch.autograd.grad(x, agent.actor_head.bias)[0] for x in entropies)
    torch.testing.assert_close(ours, pathwise, atol=1e-3, rtol=0)


def test_categorical_samples_follow_the_policy():
    agent, *_ = build(EAPO_PROCGEN, EAPO_PROCGEN.args())
    agent.features = lambda obs: obs
    agent.actor_head.bias.data[:] = torch.linspace(-2, 2, 15)
    reference = distributions.Categorical(logits=torch.linspace(-2, 2, 15))
    obs = torch.zeros(50_000, 256)
    step = agent.act(obs)
    action, log_prob = step["actions"], step["log_probs"]
    torch.testing.assert_close(action.bincount() / len(obs), reference.probs, atol=0.007, rtol=0)
    torch.testing.assert_close(log_prob, reference.log_prob(action))
    torch.testing.assert_close(agent(obs, action)["entropy"][0], reference.entropy())
