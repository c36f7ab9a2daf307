"""What every script promises about its run folder: logging, determinism, stopping and resuming."""

import contextlib
import errno
import json
import os
import pty
import shutil
import signal
import subprocess
import sys
import termios
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

from eapo_tools import scripts
from support import (
    EAPO,
    ROOT,
    SAC,
    checkpoint,
    config,
    contents,
    continuous,
    edited_copy,
    every_experiment,
    on_policy,
    over,
    rows,
    run,
    same_weights,
    scores_only,
)

ENDLESS = ["--env-id", "toy_envs:Endless-v0", "--checkpoint-seconds", 0, "--eval-max-steps", 5]


def steps(folder, key="charts/SPS"):
    return [row["global_step"] for row in rows(folder) if key in row]


@pytest.fixture(autouse=True)
def short_sac_rows(monkeypatch):
    monkeypatch.setattr(SAC.script, "STEPS_PER_ROW", 16)


@every_experiment
def test_the_folder_describes_the_run(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", "--gamma", 0.9, "--num-evals", 2)
    saved, script = config(folder), Path(experiment.script.__file__)
    assert (saved["format_version"], saved["finished"], saved["args"]["gamma"]) == (2, True, 0.9)
    assert saved["versions"]["torch"].split("+")[0] == torch.__version__.split("+")[0]
    assert (folder / script.name).read_bytes() == script.read_bytes()
    assert steps(folder, "eval/trajectory_entropy") == steps(folder)[1:]
    assert checkpoint(folder)["progress"]["global_step"] == steps(folder)[-1] >= 48


@on_policy
def test_cleanrls_metrics_and_the_annealed_rate(experiment, tmp_path):
    flags = ["--anneal-lr", "--learning-rate", 3e-4, "--num-steps", 64, "--total-timesteps", 384]
    log = rows(experiment.train(tmp_path / "run", *flags))
    assert [row["charts/learning_rate"] for row in log] == pytest.approx([3e-4, 2e-4, 1e-4])
    names = "policy_loss", "value_loss", "entropy", "approx_kl", "clipfrac", "explained_variance"
    assert {f"losses/{name}" for name in names} <= set().union(*log)  # once a reward is seen
    assert ("losses/entropy_critic_loss" in log[0]) == ("eapo" in experiment.script.__name__)


@on_policy
def test_the_advantages_follow_the_schedules_across_a_resume(experiment, tmp_path, monkeypatch):
    name = "soft_advantages" if "eapo" in experiment.script.__name__ else "ppo_advantages"
    advantages, used = getattr(experiment.script, name), []

    def spy(rollout, args):
        used.append((float(args.tau), float(args.gamma)))
        if len(used) == 2:
            signal.raise_signal(signal.SIGTERM)
        return advantages(rollout, args)

    monkeypatch.setattr(experiment.script, name, spy)
    flags = ["--tau", 0.3, "--anneal-tau", "--gamma", 0.9, "--horizon-growth", 512]
    assert experiment.exit_code(tmp_path / "run", *flags) == 143
    log = rows(experiment.train(tmp_path / "run", *flags))
    horizons = 10, 10 * 2, 10 * 16  # 512 to the powers 0, 1/9 and 4/9
    assert [tau for tau, _ in used] == pytest.approx([0.3, 0.2, 0.1])
    assert [gamma for _, gamma in used] == pytest.approx([1 - 1 / h for h in horizons])
    assert [(row["charts/tau"], row["charts/gamma"]) for row in log] == used


@every_experiment
def test_the_seed_alone_decides_the_weights(experiment, tmp_path):
    plain = experiment.train(tmp_path / "plain")
    watched = experiment.train(tmp_path / "watched", "--num-evals", 3, "--checkpoint-seconds", 0)
    assert same_weights(plain, watched)
    assert not same_weights(plain, experiment.train(tmp_path / "other", "--seed", 2))


@over("eapo", "eapo_procgen", "sac")
def test_video_needs_no_display_and_leaves_the_weights_alone(experiment, tmp_path):
    """In a new process, since a failed renderer would end this one."""
    headless = {name: value for name, value in os.environ.items() if name != "DISPLAY"}
    result = run(experiment.command("--run-dir", "filmed", "--capture-video"), env=headless)
    assert result.returncode == 0, result.stderr
    assert same_weights(tmp_path / "filmed", experiment.train(tmp_path / "plain"))
    (path,) = (tmp_path / "filmed" / "videos").iterdir()
    with Image.open(path) as video:
        assert video.n_frames > 3
        assert len(video.convert("RGB").getcolors(2**24)) > 20


@every_experiment
def test_a_lone_copy_scores_a_saved_run_as_training_did(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", "--num-evals", 1)
    before, expected = contents(folder), rows(folder)[-1]
    del expected["time/elapsed"], expected["charts/memory_gb"]
    (tmp_path / "empty").mkdir()
    script = shutil.copy(experiment.script.__file__, tmp_path / "empty")
    command = [sys.executable, script, "--run-dir", folder, "--evaluate"]
    result = run(command, cwd=tmp_path / "empty", env=os.environ | {"CUDA_VISIBLE_DEVICES": ""})
    assert json.loads(result.stdout) == pytest.approx(expected, rel=1e-3)
    assert contents(folder) == before


@every_experiment
def test_a_finished_run_is_left_alone_extended_or_refused(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", "--num-evals", 1)
    before, early = contents(folder), rows(folder)
    assert experiment.script.main(["--run-dir", str(folder)]) == scores_only(early[-1])
    refusal = experiment.refusal(folder, "--gamma", 0.5, "--seed", 7)
    assert "--seed was 1, now 7" in refusal and "--gamma was 0.99" in refusal
    assert contents(folder) == before

    experiment.train(folder, "--num-evals", 1, "--total-timesteps", 96)
    assert rows(folder)[: len(early)] == early
    assert steps(folder, "eval/episodic_return") == [steps(folder)[2], steps(folder)[5]]
    assert (
        checkpoint(folder)["q_optimizer" if experiment is SAC else "optimizer"]["state"][0]["step"]
        >= 24
    )


@every_experiment
def test_a_resume_restores_all_of_the_learner(experiment, tmp_path, monkeypatch):
    saved = checkpoint(folder := experiment.train(tmp_path / "run"))
    monkeypatch.setattr(experiment.script.Run, "keep_training", lambda self: False)
    restored = checkpoint(experiment.train(folder, "--total-timesteps", 96))
    for name in saved.keys() - {"progress", "task", "network"}:
        part = (lambda x: x["state"]) if "optimizer" in name else dict
        torch.testing.assert_close(part(restored[name]), part(saved[name]), rtol=0, atol=0)


@continuous
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT"])
def test_a_signal_saves_and_the_same_command_continues(experiment, name, tmp_path, monkeypatch):
    flags = [*ENDLESS, "--checkpoint-seconds", 1000]
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", f"{name}:12")
        assert experiment.exit_code(tmp_path / "run", *flags) == 128 + signal.Signals[name]
    assert checkpoint(tmp_path / "run")["progress"]["global_step"] == 32
    assert "already past" in experiment.refusal(tmp_path / "run", *flags, "--total-timesteps", 20)
    assert steps(experiment.train(tmp_path / "run", *flags)) == [16, 32, 48]


def test_an_interrupted_final_evaluation_is_made_on_resuming(tmp_path, monkeypatch):
    flags = [*ENDLESS, "--num-evals", 1, "--eval-max-steps", 50]
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "SIGTERM:40")
        EAPO.exit_code(tmp_path / "run", *flags)
    assert not config(tmp_path / "run")["finished"]
    assert steps(EAPO.train(tmp_path / "run", *flags), "eval/episodic_return") == [48]


def test_a_kill_loses_and_doubles_no_row(tmp_path):
    flags = [*ENDLESS, "--checkpoint-seconds", 1000, "--num-evals", 3, "--total-timesteps", 144]
    result = run(
        EAPO.command("--run-dir", "run", *flags), env=os.environ | {"TOY_FAULT": "SIGKILL:44"}
    )
    folder = tmp_path / "run"
    assert result.returncode == -signal.SIGKILL
    assert checkpoint(folder)["progress"]["global_step"] == 48 < steps(folder)[-1]
    with (folder / "metrics.jsonl").open("a") as file:
        file.write('{"global_step": 9')
    assert steps(EAPO.train(folder, *flags)) == list(range(16, 145, 16))
    assert steps(folder, "eval/episodic_return") == [48, 96, 144]


@every_experiment
def test_dying_in_a_save_leaves_the_last_checkpoint_good(experiment, tmp_path, monkeypatch):
    real_save = torch.save

    def save(state, file):
        if state["progress"]["global_step"] > 24:
            file.write(b"half a checkpoint")
            raise SystemExit(137)
        real_save(state, file)

    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", save)
        experiment.exit_code(tmp_path / "run", "--checkpoint-seconds", 0)
    assert checkpoint(tmp_path / "run")["progress"]["global_step"] == 16
    assert [step // 16 for step in steps(experiment.train(tmp_path / "run"))] == [1, 2, 3]


@continuous
@pytest.mark.parametrize("fault", ["reward", "huge", "obs"])
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_non_finite_value_stops_the_run_at_a_good_checkpoint(
    experiment, fault, tmp_path, monkeypatch
):
    monkeypatch.setenv("TOY_FAULT", f"{fault}:12")
    cause = {"obs": "observation", "reward": "reward", "huge": ""}[fault]
    assert f"non-finite {cause}" in experiment.refusal(tmp_path / "run", *ENDLESS)
    saved = checkpoint(tmp_path / "run")
    assert saved["progress"]["global_step"] == 16
    assert all(x.isfinite().all() for x in saved["agent"].values())
    monkeypatch.delenv("TOY_FAULT")
    assert steps(experiment.train(tmp_path / "run", *ENDLESS)) == [16, 32, 48]


@every_experiment
def test_two_jobs_in_one_second_get_two_folders(experiment, monkeypatch):
    monkeypatch.setattr(time, "time", lambda: 1000)
    args = experiment.args("--exp-name", "a/b")
    folders = [str(experiment.script.make_run_folder(args)) for _ in range(2)]
    assert folders == [f"runs/{args.env_id}__a-b__1__{stamp}" for stamp in (1000, 1001)]


def test_a_live_run_draws_a_bar_and_keeps_others_out(tmp_path):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 120))
    flags = ["--total-timesteps", "1e9"]
    with subprocess.Popen(EAPO.command("--run-dir", "run", *flags), stderr=terminal) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"return" not in shown:
                shown += os.read(screen, 1000)
            assert "in use by another process" in EAPO.refusal(tmp_path / "run", *flags)
        finally:
            process.send_signal(signal.SIGINT)
            with contextlib.suppress(OSError):
                while os.read(screen, 1000):
                    pass
    assert process.returncode == 130
    assert b"\r" in shown and b"step/s" in shown and b"<" in shown


def test_a_log_file_gets_plain_lines(tmp_path, capsys):
    EAPO.train(tmp_path / "run", "--checkpoint-seconds", 0, "--num-steps", 128)
    output = capsys.readouterr().err
    assert "\r" not in output and "step/s] return" in output


def test_a_resume_with_an_edited_script_keeps_both_versions(tmp_path):
    folder = EAPO.train(tmp_path / "run", "--exp-name", "a")
    in_the_tail = edited_copy(EAPO, "eapo_continuous", ("def cli()", "def cli(edited=True)"))
    in_the_tail.train(folder, "--total-timesteps", 64)
    assert (folder / "eapo_continuous.py").read_bytes() == EAPO.script.SOURCE
    assert (folder / "eapo_continuous_from_step_48.py").read_bytes() == in_the_tail.script.SOURCE
    assert config(folder)["sources"] == [scripts.method_hash(ROOT / "eapo_continuous.py")]
    edited_copy(EAPO, "eapo_continuous", ("# Eq. 16", "")).train(folder, "--total-timesteps", 80)
    assert len(config(folder)["sources"]) == 2


@every_experiment
def test_a_flag_that_is_not_typed_takes_its_saved_value(experiment, tmp_path):
    before = config(experiment.train(tmp_path / "run", "--gamma", 0.5, "--no-bf16"))["args"]
    assert (
        experiment.script.main(["--run-dir", "run", "--total-timesteps", "64"])["global_step"] >= 64
    )
    assert config(tmp_path / "run")["args"] == before | {"total_timesteps": 64, "run_dir": "run"}


def test_an_edited_network_is_told_where_the_runs_own_script_is(tmp_path, capsys):
    folder, own_copy = EAPO.train(tmp_path / "run"), str(tmp_path / "run" / "eapo_continuous.py")
    EAPO.evaluate(folder)
    assert own_copy not in capsys.readouterr().err
    edited_copy(EAPO, "tanh", ("second, nn.ReLU(inplace=True)", "second, nn.Tanh()")).evaluate(
        folder
    )
    assert f"differs from the run's own copy, {own_copy}" in capsys.readouterr().err
    deeper = edited_copy(EAPO, "deeper", ("*norm, nn.ReLU", "nn.LayerNorm(width), nn.ReLU"))
    assert "does not fit" in deeper.refusal(folder, "--total-timesteps", 64)
    assert own_copy in capsys.readouterr().err


def test_a_new_flag_is_accepted_on_a_resume_and_dated(tmp_path):
    folder = EAPO.train(tmp_path / "run")
    newer = edited_copy(EAPO, "newer", ("    # PPO\n", "    bonus: float = 1.0\n"))
    for total in 64, 80:
        newer.train(folder, "--bonus", 0, "--total-timesteps", total)
    assert (config(folder)["added_flags"], config(folder)["args"]["bonus"]) == ({"bonus": 48}, 0)
    assert "--bonus was 0.0, now 2.0" in newer.refusal(folder, "--bonus", 2)


def test_an_extra_optimiser_and_its_scheduler_continue(tmp_path):
    set_up = """    extra = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=1.0)
    halving = torch.optim.lr_scheduler.ExponentialLR(extra, 0.5)
    with open_run(args, evaluator, extra=extra, halving=halving, """
    step = "extra.step(), halving.step()\n"
    step += '            run.log(metrics | {"rate": extra.param_groups[0]["lr"]},'
    copy = edited_copy(
        EAPO, "extra", ("    with open_run(args, evaluator, ", set_up), ("run.log(metrics,", step)
    )
    for total in 32, 64:
        copy.train(tmp_path / "run", "--total-timesteps", total)
    assert [row["rate"] for row in rows(tmp_path / "run")] == [1 / 2, 1 / 4, 1 / 8, 1 / 16]


@every_experiment
def test_main_runs_in_a_thread_and_returns_the_final_scores(experiment, tmp_path):
    with ThreadPoolExecutor() as pool:
        argv = experiment.argv("--run-dir", "run", "--num-evals", 2)
        scores = pool.submit(experiment.script.main, argv).result()
    assert scores == scores_only(rows(tmp_path / "run")[-1])
    assert "eval/episodic_return" in scores


def test_a_file_system_without_locks_trains(tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert config(EAPO.train(tmp_path / "run"))["finished"]


def test_a_system_without_linuxs_calls_trains(tmp_path):
    hide = "import ctypes, os, runpy, sys, torch, envpool; del os.sched_getaffinity; "
    hide += (
        "ctypes.CDLL = lambda *_: object(); runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    )
    flags = "--run-dir run --num-threads None --num-evals 1"
    result = run([sys.executable, "-c", hide, *EAPO.command(*flags.split())[1:]])
    assert result.returncode == 0, result.stderr
    assert config(tmp_path / "run")["hardware"]["threads"] == os.cpu_count()


def test_a_gpu_that_torch_cannot_use_stops_the_run(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: NVIDIA A100")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cannot use this GPU" in EAPO.refusal(tmp_path / "run", "--cuda")
    assert config(EAPO.train(tmp_path / "run", "--no-cuda"))["finished"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert config(EAPO.train(tmp_path / "hidden", "--cuda"))["finished"]


def test_a_full_disk_is_named_in_one_line_and_loses_nothing(tmp_path):
    before = checkpoint(folder := EAPO.train(tmp_path / "run"))["progress"]
    (folder / "checkpoint.pt.partial").symlink_to("/dev/full")
    result = run(EAPO.command("--run-dir", folder, "--total-timesteps", 64))
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert result.stderr.endswith("checkpoint.pt: [Errno 28] No space left on device\n")
    assert checkpoint(folder)["progress"] == before
