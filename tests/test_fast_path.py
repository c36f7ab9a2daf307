"""torch.compile and CUDA graphs change nothing.

Each test runs on CUDA where there is a GPU, and everywhere on the CPU with emulated graphs and
a compiler that traces but generates no code.
"""

import copy
import itertools

import pytest
import torch
from torch._inductor import config as inductor_config

import graph_emulator
import sac_baseline as sac
from support import (
    EAPO,
    EXPERIMENTS,
    SAC,
    SCRIPTS,
    build,
    checkpoint,
    edited_copy,
    every_experiment,
    make_agent,
    over,
    rows,
    same_weights,
)

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def compile_anywhere(function, args):
    options = {"backend": "aot_eager", "fullgraph": True, "dynamic": False}
    return torch.compile(function, disable=not args.job.compile, **options)


@pytest.fixture(params=["emulated", pytest.param("cuda", marks=needs_gpu)])
def device(request, monkeypatch):
    """The flag that selects the device, with the fast path on by default."""
    torch.compiler.reset()
    if request.param == "cuda":
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)  # it rounds by kernel
        return "--cuda"
    graph_emulator.install(monkeypatch)
    for script in SCRIPTS:
        monkeypatch.setattr(script.Job, "graphs", property(lambda job: job.cudagraphs))
        monkeypatch.setattr(script, "compiled", compile_anywhere)
    return "--no-cuda"


EAGER = ["--no-compile", "--no-cudagraphs"]
COMBINATIONS = [EAGER, EAGER[:1], EAGER[1:], []]


def weights(module):
    return torch.cat([p.detach().flatten() for p in module.parameters()])


def assert_same_movement(movements, device):
    """Only a GPU's compiler changes the kernels, and Adam magnifies their rounding."""
    tolerance = 0.1 if device == "--cuda" else 1e-3
    for movement in movements[1:]:
        assert (movement - movements[0]).norm() < tolerance * movements[0].norm()


@over("eapo", "eapo_procgen", "discrete", "trpo", "ppo", "tuned")
def test_all_four_combinations_give_the_eager_update(experiment, device):
    script, movements = experiment.script, []
    precision = [] if script is EAPO.script else ["--no-bf16"]
    start, loss_fn, batch = build(experiment, experiment.args(device, *EAGER, *precision))
    for flags in COMBINATIONS:
        args, agent = experiment.args(device, *flags, *precision), copy.deepcopy(start)
        optimizer = script.make_adam(agent.parameters(), 1e-4, 1e-5, args)
        step = script.make_gradient_step(loss_fn, agent, optimizer, batch, args)
        for i in range(8):
            agent.critic_head.update(batch.targets[batch.real] + i)
            step(torch.arange(i, i + 8, device=batch.real.device))
        movements.append(weights(agent) - weights(start))
    assert_same_movement(movements, device)


@inductor_config.patch(fallback_random=True)  # compiled code then draws the eager noise
def test_all_four_combinations_give_the_eager_sac_update(device):
    movements = []
    for flags in COMBINATIONS:
        args = SAC.args(device, *flags)
        sac.set_up_torch(args)
        agent, task = make_agent(sac, args), sac.make_continuous_envs(args, [0]).task
        buffer = sac.ReplayBuffer(task, args)
        buffer.rows.normal_()
        before = weights(agent)
        cycle = sac.make_update_cycle(agent, sac.make_sac_optimizers(agent, args), buffer, args)
        for i in range(8):
            buffer.size.fill_(1 + 20 * i)
            cycle()
        movements.append(weights(agent) - before)
    assert_same_movement(movements, device)


@over(*EXPERIMENTS, "tuned")
def test_a_whole_graphed_run_equals_the_eager_run(experiment, device, tmp_path):
    """Only the graphed run evaluates, so this also shows that its graph leaves training alone."""
    size = ["--num-envs", 32, "--total-timesteps", 768] if device == "--cuda" else []  # two pools
    flags = [device, *size, "--no-compile"]
    eager = experiment.train(tmp_path / "eager", *flags, "--no-cudagraphs")
    graphed = experiment.train(tmp_path / "graphed", *flags, "--num-evals", 3)
    tolerance = 1e-4 if device == "--cuda" else 0
    torch.testing.assert_close(
        checkpoint(graphed)["agent"], checkpoint(eager)["agent"], atol=tolerance, rtol=tolerance
    )


@pytest.mark.parametrize("resumed", [False, True])
def test_the_learning_rate_is_not_frozen_into_the_graph(resumed, device, tmp_path):
    script, args = EAPO.script, EAPO.args(device, "--no-compile", "--anneal-lr")
    agent, loss_fn, batch = build(EAPO, args)
    optimizer = script.make_adam(agent.parameters(), 1e-3, 1e-5, args)
    step = script.make_gradient_step(loss_fn, agent, optimizer, batch, args)
    if resumed:  # from a checkpoint that was written on the CPU, with no graphs
        folder = EAPO.train(tmp_path / "run", *EAGER)
        script.load_checkpoint(folder, {"agent": agent, "optimizer": optimizer})
    script.update(step, args)
    for rate, moves in (0, False), (1e-3, True):
        before = weights(agent)
        script.set_learning_rate(
            optimizer, torch.tensor(rate, dtype=torch.float64, device=args.job.device)
        )
        script.update(step, args)
        assert torch.equal(weights(agent), before) != moves


@over("eapo", "eapo_procgen")
def test_sampling_noise_is_not_frozen_into_the_graph(experiment, device):
    script, args = experiment.script, experiment.args(device)
    agent, _, batch = build(experiment, experiment.args(device, *EAGER))
    act, obs = script.make_actor(script.compiled(agent.act, args), args), batch.obs[0, :1].cpu()
    samples = torch.stack([act(obs)["env_actions"].cpu().clone() for _ in range(304)][4:]).float()
    expected = torch.e**-2 if experiment is EAPO else (15**2 - 1) / 12  # uniform over 15 actions
    assert samples.var(0).mean().item() == pytest.approx(expected, rel=0.2)


def test_the_emulator_freezes_what_a_real_graph_would(monkeypatch):
    graph_emulator.install(monkeypatch)
    monkeypatch.setattr(EAPO.script.Job, "graphs", True)
    args, total, floats = EAPO.script.Args(), torch.zeros(()), itertools.count(1)
    add = EAPO.script.graphed(lambda: total.add_(next(floats)), args)
    assert [add().item() for _ in range(6)] == [1, 3, 6, 10, 14, 18]
    read = EAPO.script.graphed(total.item, args)
    with pytest.raises(AssertionError, match="local_scalar"):
        [read() for _ in range(4)]


@needs_gpu
@every_experiment
def test_default_cuda_runs_repeat_resume_and_open_on_the_cpu(experiment, tmp_path):
    """With 32 environments: two pools, compiled and graphed."""
    flags = ["--cuda", "--num-envs", 32, "--num-evals", 2]
    for name, steps in itertools.product("ab", [768, 1536]):
        torch.compiler.reset()
        experiment.train(tmp_path / name, *flags, "--total-timesteps", steps)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    scores = experiment.evaluate(tmp_path / "a", "--no-cuda")
    assert scores["global_step"] == rows(tmp_path / "a")[-1]["global_step"]


@needs_gpu
def test_the_default_cuda_configuration_learns(tmp_path, monkeypatch):
    torch.compiler.reset()
    pools, collect = set(), EAPO.script.collect_rollout
    monkeypatch.setattr(
        EAPO.script, "collect_rollout", lambda p, *rest: pools.add(len(p)) or collect(p, *rest)
    )
    flags = "--env-id InvertedPendulum-v4 --preset tuned --total-timesteps 2e5 --num-evals 1"
    scores = EAPO.script.main([*flags.split(), "--run-dir", "run"])
    assert pools == {2}
    assert rows(tmp_path / "run")[0]["charts/episodic_return"] < 30
    assert scores["eval/episodic_return"] > 900


def test_a_scheduled_flag_is_not_frozen_into_the_graph(device, tmp_path):
    logged = '    terms["tau"] = args.tau.float()\n    critic_loss ='
    copy = edited_copy(EAPO, "logs_tau", ("    critic_loss =", logged))
    if device != "--cuda":
        copy.script.Job.graphs, copy.script.compiled = True, compile_anywhere
    log = rows(copy.train(tmp_path / "run", device, "--tau", 0.3, "--anneal-tau"))
    assert [row["losses/tau"] for row in log] == pytest.approx([0.3, 0.2, 0.1])
