"""The loss and the update, against each other and against Stable-Baselines3."""

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from stable_baselines3.common.logger import Logger

from eapo_tools import peers
from support import (
    EAPO,
    EAPO_PROCGEN,
    PPO,
    PPO_PROCGEN,
    build,
    changed,
    flat,
    make_envs,
    on_policy,
    over,
    rows,
)


@pytest.mark.parametrize("pair", [(EAPO, PPO), (EAPO_PROCGEN, PPO_PROCGEN)], ids=["mlp", "cnn"])
def test_eapo_without_entropy_takes_ppos_step(pair):
    eapo, ppo = pair
    extra = ["--no-bf16"] if ppo is PPO_PROCGEN else ["--num-steps", "64", "--no-bf16"]
    eapo_args, ppo_args = (
        eapo.args("--tau", 0, "--entropy-critic-coef", 0, *extra),
        ppo.args(*extra),
    )
    two, eapo_loss, batch = build(eapo, eapo_args)
    one, ppo_loss, *_ = build(ppo, ppo_args)

    def first_head(agent):
        return {k: x[:1] if "critic_head" in k else x for k, x in agent.state_dict().items()}

    one.load_state_dict(first_head(two))
    start = one.actor_head.weight.clone()
    single = changed(batch, values=batch.values[..., :1], next_values=batch.next_values[..., :1])
    ppo_batch = changed(single, **ppo.script.ppo_advantages(single, ppo_args))
    for script, args, agent, loss, data in [
        (eapo.script, eapo_args, two, eapo_loss, batch),
        (ppo.script, ppo_args, one, ppo_loss, ppo_batch),
    ]:
        agent.critic_head.update(data.targets[data.real])
        optimizer = script.make_adam(agent.parameters(), args.learning_rate, 1e-5, args)
        script.make_gradient_step(loss, agent, optimizer, data, args)(
            torch.arange(data.real.numel())
        )
    assert (one.actor_head.weight - start).abs().max() > 4e-5
    torch.testing.assert_close(first_head(two), one.state_dict(), atol=1e-6, rtol=1e-5)


@over("ppo", "ppo_procgen")
def test_the_baseline_agrees_with_stable_baselines3(experiment, tmp_path):
    """Its PPO.train, with its own distributions, runs on our networks' raw outputs."""
    script = experiment.script
    args = experiment.args("--ent-coef", 0.01, "--no-bf16", "--num-envs", 1, "--num-steps", 16)
    agent, loss_fn, batch = build(experiment, args)
    batch = flat(batch)
    batch.real.fill_(True)
    batch.log_probs.add_(0.2 * torch.randn(16))
    loss, terms = loss_fn(agent, batch, args)
    gradients = torch.autograd.grad(loss, list(agent.parameters()))
    assert 0 < terms["clipfrac"] < 1

    envs = peers.PoolAdapter(make_envs(script, args, [0]).envs, peers.Stopwatch(tmp_path, 1))
    model = sb3.PPO(
        "MlpPolicy", envs, 0.0, n_steps=16, batch_size=16, n_epochs=1, clip_range=args.clip_coef,
        ent_coef=0.01, vf_coef=0.5, max_grad_norm=1e9, device="cpu",
    )  # fmt: skip

    def evaluate_actions(obs, actions):
        features = agent.features(obs.permute(0, 2, 3, 1) if args.procgen else obs)
        output, values = agent.policy(features), agent.values(features)
        inputs = [output] if args.procgen else [output.loc, output.scale.log()]
        policy = model.policy.action_dist.proba_distribution(*inputs)
        return values, policy.log_prob(actions), policy.entropy()

    model.policy.evaluate_actions = evaluate_actions
    model.set_logger(Logger(None, []))
    buffer = model.rollout_buffer
    buffer.full = True
    for name, x in {
        "observations": batch.obs.permute(0, 3, 1, 2) if args.procgen else batch.obs,
        "actions": batch.actions.float().reshape(16, -1),
        "log_probs": batch.log_probs,
        "advantages": batch.advantages,
        "returns": batch.targets[:, 0],
    }.items():
        setattr(buffer, name, x.numpy()[:, None])
    model.train()
    theirs = model.logger.name_to_value
    assert loss.item() == pytest.approx(theirs["train/loss"], rel=1e-4)
    assert terms["approx_kl"].item() == pytest.approx(theirs["train/approx_kl"], rel=1e-4)
    assert terms["clipfrac"].item() == pytest.approx(theirs["train/clip_fraction"])
    torch.testing.assert_close(
        gradients, [p.grad for p in agent.parameters()], atol=1e-4, rtol=1e-3
    )


def test_the_eapo_loss_by_hand():
    args = EAPO.args("--no-norm-adv", "--vf-coef", 0.5, "--entropy-critic-coef", 0.1)
    agent, loss_fn, batch = build(EAPO, args)
    batch = flat(batch, 2)
    agent.critic_head.std[:] = torch.tensor([2.0, 10.0])
    with torch.no_grad():
        new = agent(batch.obs, batch.actions)
    batch = changed(
        batch,
        log_probs=new["log_probs"] - torch.tensor([2.0, 2.0]).log(),  # both ratios are 2
        advantages=torch.tensor([1.0, -1.0]),
        targets=new["values"] + torch.tensor([4.0, 30.0]),
    )
    expected = -(1.15 - 2) / 2 + 0.5 * (2**2 + 0.1 * 3**2)
    assert loss_fn(agent, batch, args)[0].item() == pytest.approx(expected, rel=1e-5)


@over("eapo", "ppo")
@settings(max_examples=12)
@given(shift=st.floats(-2, 2), spread=st.floats(0.5, 2), limit=st.floats(0.01, 1))
def test_the_kl_penalty_is_each_states_excess(experiment, shift, spread, limit):
    """Of four states, one has moved, two have not, and the filler has moved furthest."""
    args = experiment.args("--squash", "--kl-limit", limit)
    agent, loss_fn, batch = build(experiment, args)
    batch = flat(batch, 4)
    batch.real[:] = torch.tensor([True, True, True, False])
    batch.mu[0] += shift * batch.sigma[0]
    batch.sigma[0] *= spread
    batch.mu[3] += 100
    x = np.linspace(-20, 20, 4001)  # in units of the new policy, which is then a standard normal
    old, new = stats.norm(shift, spread), stats.norm()
    kl = 3 * np.trapezoid(old.pdf(x) * (old.logpdf(x) - new.logpdf(x)), x)  # Hopper has 3 actions
    penalised = loss_fn(agent, batch, args)[0]
    plain = loss_fn(agent, batch, experiment.args("--squash"))[0]
    assert (penalised - plain).item() == pytest.approx(max(kl - limit, 0) / 3, abs=1e-3)


@over("eapo", "ppo")
def test_the_kl_penalty_holds_an_update_that_clipping_does_not(experiment):
    script, moved = experiment.script, {}
    for limit in None, 0.05:
        args = experiment.args("--kl-limit", limit, "--num-steps", 64, "--update-epochs", 50)
        agent, loss_fn, batch = build(experiment, args)
        optimizer = script.make_adam(agent.parameters(), 1e-2, 1e-5, args)
        script.update(script.make_gradient_step(loss_fn, agent, optimizer, batch, args), args)
        old = torch.distributions.Normal(batch.mu, batch.sigma)
        new = agent.policy(agent.features(batch.obs))
        moved[limit] = torch.distributions.kl_divergence(old, new).sum(-1).max().item()
    assert moved[0.05] < 0.25 and moved[None] > 1


@on_policy
def test_the_rollout_is_on_policy(experiment):
    args = experiment.args()
    agent, loss_fn, batch = build(experiment, args)
    assert loss_fn(agent, flat(batch), args)[1]["approx_kl"] < 1e-6


@pytest.mark.parametrize("real_count", [0, 1, 5])
def test_filler_steps_reach_neither_loss_nor_gradient(real_count):
    args = EAPO.args("--no-bf16")
    agent, loss_fn, batch = build(EAPO, args)
    batch = flat(batch)
    batch.real[:] = torch.arange(16) < real_count
    for x in batch.advantages, batch.targets, batch.log_probs:
        x[real_count:] = -1e6
    results = []
    for data in batch, changed(batch, **{k: x[:real_count] for k, x in vars(batch).items()}):
        loss, terms = loss_fn(agent, data, args)
        results.append((terms, torch.autograd.grad(loss, list(agent.parameters()))))
        assert loss.isfinite()
    torch.testing.assert_close(*results)


@over("eapo", "ppo")
def test_filler_steps_do_not_reach_popart(experiment, tmp_path):
    """Episodes last one step, and pay less than 0. A filler pays 0."""
    flags = ["--env-id", "toy_envs:Peak-v0", "--popart-beta", 1, "--total-timesteps", 16]
    (row,) = rows(experiment.train(tmp_path / "run", *flags, "--tau", 0))
    assert row["charts/episodes"] == 8
    assert row["popart/mean"] == pytest.approx(row["charts/episodic_return"], rel=1e-5)


def test_an_epoch_visits_each_sample_once_and_target_kl_stops_early():
    seen = []

    def gradient_step(indices):
        seen.append(indices)
        return {"approx_kl": torch.tensor(0.01 * len(seen))}

    metrics = EAPO.script.update(
        gradient_step, EAPO.args("--update-epochs", 9, "--target-kl", 0.03)
    )
    epochs = torch.cat(seen).view(-1, 16)
    assert np.array_equal(np.sort(epochs), [range(16)] * 2)
    assert not torch.equal(*epochs)
    assert metrics == {"losses/approx_kl": pytest.approx(0.025)}
