"""Procgen's ids, levels and precision."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import eapo_procgen as procgen
from eapo_tools import paper
from support import EAPO_PROCGEN, build, flat, over, rows, run

both_scripts = over("eapo_procgen", "ppo_procgen")


@pytest.mark.parametrize("game", paper.GAMES)
def test_every_game_steps_and_its_two_sets_of_levels_never_meet(game):
    args = EAPO_PROCGEN.args("--env-id", game)
    assert build(EAPO_PROCGEN, args)[2].obs.float().std() > 10
    levels = {}
    for suite, make_envs in procgen.procgen_suites().items():
        envs = make_envs(args, list(range(4))).envs
        levels[suite] = np.concatenate([envs.reset()[1]["level_seed"] for _ in range(8)])
    assert (
        0 <= levels["eval_train"].min() <= levels["eval_train"].max() < 200 <= levels["eval"].min()
    )
    assert len(set(levels["eval"])) == 32


@both_scripts
def test_training_stays_on_the_training_levels(experiment, tmp_path, monkeypatch):
    levels, real_send = set(), experiment.script.Envs.send

    def send(self, actions, ids=None):
        if ids is None:  # evaluation names the environments that are still playing
            levels.update(self.envs.reset()[1]["level_seed"])
        return real_send(self, actions, ids)

    monkeypatch.setattr(experiment.script.Envs, "send", send)
    flags = ["--num-levels", 3, "--num-evals", 1, "--learning-rate", 0]
    last = rows(experiment.train(tmp_path / "run", *flags))[-1]
    assert levels == {0, 1, 2}
    for suite in "eval", "eval_train":  # six steps of a nearly uniform policy
        assert last[f"{suite}/trajectory_entropy"] == pytest.approx(6 * np.log(15), rel=0.05)


@both_scripts
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--env-id starpilot", "StarpilotEasy-v0"),
        ("--env-id StarPilot", "StarpilotEasy-v0"),
        ("--env-id StarpilotEasy-v0", "StarpilotEasy-v0"),
        ("--env-id CoinRunHard-v0", "CoinrunHard-v0"),
        ("--env-id maze --distribution-mode Hard", "MazeHard-v0"),
    ],
)
def test_ids_as_people_type_them(experiment, flags, expected):
    assert experiment.args(*flags.split()).env_id == expected


@both_scripts
def test_a_missing_qt_gives_the_install_command(experiment, tmp_path, monkeypatch):
    from envpool import procgen as package

    monkeypatch.delattr(package, "ProcgenEnvSpec")
    monkeypatch.setattr(package, "_PROCGEN_IMPORT_ERROR", ImportError("libQt5Gui.so.5"))
    assert "apt-get install libqt5gui5" in experiment.refusal(tmp_path / "run")


@pytest.mark.parametrize("supported", [True, False])
def test_bf16_follows_the_gpu(supported, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: supported)
    assert procgen.parse_args([]).job.autocast.args[2] is supported


def test_a_bf16_trunk_has_float32_heads_and_nearly_the_float32_gradient():
    args = EAPO_PROCGEN.args("--no-bf16")
    agent, loss_fn, batch = build(EAPO_PROCGEN, args)
    inner, gradients = [], []
    agent.cnn.register_forward_hook(lambda module, inputs, output: inner.append(output))
    for enabled in False, True:
        agent.low_precision = partial(torch.autocast, "cpu", torch.bfloat16, enabled)
        parts = torch.autograd.grad(loss_fn(agent, flat(batch), args)[0], list(agent.parameters()))
        gradients.append(torch.cat([part.flatten() for part in parts]))
    assert batch.obs.dtype == torch.uint8
    assert [x.dtype for x in inner] == [torch.float32, torch.bfloat16]
    assert inner[1].is_contiguous(memory_format=torch.channels_last)
    assert {x.dtype for x in agent(batch.obs[0], batch.actions[0]).values()} == {torch.float32}
    assert torch.cosine_similarity(*gradients, dim=0) > 0.99


@given(st.sampled_from([1, 3, 16, 32, 48, 80]), st.integers(1, 4), st.integers(1, 24))
def test_the_folded_convolution_and_its_gradients_are_conv2ds(channels, height, width):
    torch.manual_seed(0)
    x = torch.randn(2, channels, height, width, dtype=torch.float64, requires_grad=True)
    weight = torch.randn(5, channels, 3, 3, dtype=torch.float64, requires_grad=True)
    ours, plain = procgen.folded_conv(x, weight), torch.conv2d(x, weight, padding=1)
    torch.testing.assert_close(ours, plain)
    gradients = (torch.autograd.grad(y.sin().sum(), [x, weight]) for y in (ours, plain))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("mode", ["easy", "hard", "extreme", "memory", "exploration"])
def test_every_mode_trains_and_evaluates(mode):
    """In a new process, since envpool aborts on levels that a mode does not have."""
    game = "leaper" if mode == "extreme" else "maze"
    flags = ["--env-id", game, "--distribution-mode", mode, "--num-evals", 1, "--run-dir", "run"]
    result = run(EAPO_PROCGEN.command(*flags, "--total-timesteps", 16))
    assert result.returncode == 0, result.stderr
    assert rows(Path("run"))[-1]["eval/episodic_length"] > 0
