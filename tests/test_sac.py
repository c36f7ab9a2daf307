"""SAC's target, density, replay buffer and update schedule."""

import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box
from hypothesis import given
from hypothesis import strategies as st

import sac_baseline as sac
from support import SAC, checkpoint, rows
from toy_envs import scripted


def spaces(low=-1.0, high=1.0):
    return SimpleNamespace(obs_shape=(2,), action_space=Box(low, high, (1,)))


def test_the_soft_bellman_target_by_hand():
    args = SAC.args("--gamma", 0.9, "--alpha", 0.5)
    agent = sac.SacAgent(spaces(), args)
    last = agent.target_q.net[-1]
    last.weight.zero_()
    last.bias[:, 0, 0] = torch.tensor([12.0, 10.0])
    agent.actor.forward = lambda obs: (torch.zeros(2, 1), torch.tensor([-2.0, -2.0]))
    obs = torch.zeros(2, 2)
    batch = sac.Transitions(obs, obs[:, :1], torch.ones(2), obs, torch.tensor([0.0, 1.0]))
    expected = [1 + 0.9 * (10 + 0.5 * 2), 1]
    assert sac.soft_bellman_target(agent, batch, args).tolist() == pytest.approx(expected)


@given(st.floats(-50, 50), st.floats(0.1, 100), st.floats(-1, 1), st.floats(-0.5, 0.4))
def test_the_squashed_density_integrates_to_one(low, width, mean, raw_sigma):
    policy = sac.SquashedGaussian(2, spaces(low, low + width).action_space, 4).double()
    policy.net[-1].weight.data.zero_()
    policy.net[-1].bias.data[:] = torch.tensor([mean, raw_sigma])
    torch.manual_seed(0)
    with torch.no_grad():
        action, log_prob = policy(torch.zeros(20_000, 2, dtype=torch.float64))
    action, order = action[:, 0].sort()
    assert torch.trapezoid(log_prob[order].exp(), action).item() == pytest.approx(1, abs=2e-3)
    assert low - 1e-4 <= action[0] < action[-1] <= low + width + 1e-4


def test_the_twins_are_two_separate_networks():
    twins = sac.TwinQ(2, spaces(0, 10).action_space, SAC.args("--no-bf16"))
    obs, action = torch.randn(5, 2), 10 * torch.rand(5, 1)
    for i, q in enumerate(twins(obs, action)):
        x = torch.cat([obs, action / 5 - 1], 1)
        for layer in twins.net[::2]:
            output = x @ layer.weight[i] + layer.bias[i]
            x = output.relu()
        torch.testing.assert_close(q, output[:, 0])
    assert not torch.equal(*twins(obs, action))


@given(st.integers(3, 9), st.lists(st.lists(st.booleans(), min_size=3, max_size=3), min_size=1))
def test_the_buffer_samples_exactly_the_newest_real_transitions(capacity, masks):
    buffer, kept = sac.ReplayBuffer(spaces(), SAC.args("--buffer-size", capacity)), []
    for t, mask in enumerate([[True] * 3, *masks]):
        ids = 1.0 + 3 * t + np.arange(3)
        buffer.add(
            np.c_[ids, ids], -ids[:, None], ids, np.c_[ids, ids] + 1, ids % 2, real=np.array(mask)
        )
        kept.extend(ids[mask])
    torch.manual_seed(0)
    batch = buffer.sample(500)
    assert set(batch.rewards.tolist()) == set(kept[-capacity:])
    fields = [batch.obs[:, 1], -batch.actions[:, 0], batch.next_obs[:, 0] - 1]
    assert all(torch.equal(field, batch.rewards) for field in fields)
    assert torch.equal(batch.terminated, batch.rewards % 2)


def test_time_outs_bootstrap_and_fillers_stay_out():
    args, envs = SAC.args("--learning-starts", 100), scripted([(2, True), (1, False)])
    envs.single_action_space = Box(-1, 1, (1,))
    episodes = sac.Envs(envs, [0], scale=True)
    buffer = sac.ReplayBuffer(episodes.task, args)
    for _ in range(5):
        sac.collect_step(episodes, None, buffer, args)
    stored = buffer.state_dict()["rows"][:, [0, 3, 4, 6]]  # clock, reward, next clock, terminated
    assert stored.tolist() == [[0, 1, 1, 0], [1, 2, 2, 0], [0, 11, 1, 1]]


@pytest.mark.parametrize(("envs", "ratio"), [(1, 1), (3, 1), (7, 0.25), (2, 2)])
def test_steps_and_updates_stay_right_over_a_resume(envs, ratio, tmp_path):
    flags = ["--num-envs", envs, "--updates-per-step", ratio, "--env-id", "toy_envs:Peak-v0"]
    early = checkpoint(SAC.train(tmp_path / "run", *flags))["buffer"]["rows"]
    saved = checkpoint(SAC.train(tmp_path / "run", *flags, "--total-timesteps", 100))
    log, stored = rows(tmp_path / "run"), saved["buffer"]["rows"]
    steps = math.ceil(100 / envs) * envs
    assert log[-1]["global_step"] == len(stored) == sum(r["charts/episodes"] for r in log) == steps
    assert torch.equal(stored[: len(early)], early)
    for optimizer in "q_optimizer", "actor_optimizer", "alpha_optimizer":
        assert saved[optimizer]["state"][0]["step"] == (steps - 8) * ratio // 2 * 2


@pytest.mark.parametrize(
    ("flags", "target", "sign"), [([], 5, 1), ([], -50, -1), (["--no-autotune"], 5, 0)]
)
def test_one_update_moves_the_targets_and_the_temperature(flags, target, sign):
    args = SAC.args("--policy-frequency", 1, "--polyak", 0.25, "--tau", 0.3, *flags)
    agent, buffer = sac.SacAgent(spaces(), args), sac.ReplayBuffer(spaces(), args)
    assert agent.target_entropy == -1
    agent.target_entropy, old = target, agent.target_q.net[0].weight.clone()
    buffer.rows.normal_()
    buffer.size.fill_(100)
    sac.make_update_cycle(agent, sac.make_sac_optimizers(agent, args), buffer, args)()
    new = agent.q.net[0].weight
    assert (new - old).abs().max().item() == pytest.approx(1e-3, rel=0.01)  # one Adam step
    torch.testing.assert_close(
        agent.target_q.net[0].weight, 0.75 * old + 0.25 * new, atol=1e-6, rtol=0
    )
    assert agent.log_alpha.item() == pytest.approx(math.log(0.3) + sign * 1e-3, abs=1e-5)


def test_the_policy_step_computes_no_gradient_for_the_critics(monkeypatch):
    """Compiled code computes a gradient for every input that asks for one."""
    args, asked = SAC.args(), []
    agent, buffer = sac.SacAgent(spaces(), args), sac.ReplayBuffer(spaces(), args)
    buffer.size.fill_(100)
    agent.q.register_forward_hook(
        lambda q, *_: asked.append({weight.requires_grad for weight in q.parameters()})
    )
    cycle = sac.make_update_cycle(agent, sac.make_sac_optimizers(agent, args), buffer, args)
    cycle(), cycle()
    assert asked == [{True}, {True}, {False}, {False}] * 2
