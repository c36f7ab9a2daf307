"""bfloat16 reaches the critics and never the policy."""

import copy
from functools import partial

import pytest
import torch

from support import EAPO, SAC, build, collect, continuous, flat, make_agent, over, rows, scores_only

WIDE = ["--actor-width", 256, "--critic-width", 256]


@pytest.fixture
def cpu(monkeypatch):
    """Sets what the CPU claims. torch can run bfloat16 on any, if slowly."""
    real = dict(torch.cpu.get_capabilities())
    yield lambda **flags: monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: real | flags)
    torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("flags", "avx512_bf16", "amx_bf16", "dtype", "products"),
    [
        ([], True, False, torch.bfloat16, "medium"),
        ([], True, True, torch.bfloat16, "highest"),
        ([], False, False, torch.float32, "highest"),
        (["--no-bf16"], True, False, torch.float32, "medium"),
    ],
)
@continuous
def test_the_fast_path_follows_the_cpu(
    experiment, cpu, flags, avx512_bf16, amx_bf16, dtype, products
):
    cpu(avx512_bf16=avx512_bf16, amx_bf16=amx_bf16)
    experiment.script.set_up_torch(args := experiment.args(*flags))
    assert torch.get_float32_matmul_precision() == products
    agent, seen, obs = make_agent(experiment.script, args), [], torch.randn(4, 11)
    hidden = agent.q.net[2] if experiment is SAC else agent.critic[2]
    hidden.register_forward_hook(lambda layer, inputs, output: seen.append(output.dtype))
    values = agent.q(obs, obs[:, :3]) if experiment is SAC else agent.values(obs)
    assert (seen, values.dtype) == ([dtype], torch.float32)


@continuous
def test_the_policy_keeps_float32s_digits(experiment):
    """This fails if a release of oneDNN starts to round the products that it is sent."""
    experiment.script.set_up_torch(args := experiment.args(*WIDE))
    agent, obs = make_agent(experiment.script, args), torch.randn(1024, 11)
    exact = copy.deepcopy(agent).double().act(obs.double(), True)["env_actions"]
    assert (agent.act(obs, True)["env_actions"] - exact).norm() < 1e-5 * exact.norm()


@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_a_bfloat16_critic_has_nearly_the_float32_gradient(preset):
    args = EAPO.args(*WIDE, "--num-steps", 128, "--preset", preset)
    agent, loss_fn, rollout = build(EAPO, args)
    gradients = []
    for enabled in False, True:
        agent.low_precision = partial(torch.autocast, "cpu", torch.bfloat16, enabled)
        parts = torch.autograd.grad(
            loss_fn(agent, flat(rollout), args)[0], agent.critic.parameters()
        )
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert 0 < (gradients[1] - gradients[0]).norm() < 0.05 * gradients[0].norm()


@over("eapo", "ppo")
def test_the_kl_is_zero_at_a_rate_of_zero_even_with_a_tiny_sigma(experiment):
    agent, loss_fn, _ = build(experiment, args := experiment.args(*WIDE, "--num-steps", 128))
    agent.actor_head.weight.data[:3] *= 100  # means of about 1
    agent.actor_head.bias.data[3:] = -5  # a sigma of 0.007
    pools = [experiment.script.make_continuous_envs(args, [0, 1])]
    rollout = collect(experiment.script, pools, agent, args)
    rollout.advantages, rollout.targets = rollout.rewards, rollout.values
    assert loss_fn(agent, flat(rollout), args)[1]["approx_kl"] < 1e-6


@continuous
def test_a_checkpoint_scores_the_same_in_either_precision(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", *WIDE, "--num-evals", 1)
    for flag in "--bf16", "--no-bf16":
        assert experiment.evaluate(folder, flag) == scores_only(rows(folder)[-1])
