"""The sweep on one machine."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest
import torch

import report
import sweep
from eapo_tools import launch
from support import (
    ROOT,
    SCRIPTS,
    SWEEP,
    SWEEP_TINY,
    checkpoint,
    config,
    rows,
    run,
    wait_until,
)


def commands(flags, capsys):
    sweep.main(["--dry-run", *flags.split()])
    return [shlex.split(line) for line in capsys.readouterr().out.splitlines()]


def parsed(command):
    (script,) = (s for s in SCRIPTS if Path(s.__file__).name == Path(command[1]).name)
    return script.parse_args(command[2:])


@pytest.mark.parametrize(
    ("grid", "count", "settings"),
    [
        ("mujoco", 200, [(0.05, None), (0, 0.01), (0, 0.001), (0, 0.0001), (0.05, 0)]),
        ("procgen", 640, [(0.02, None), (0.005, None), (0, 0.01), (0, 0.001)]),
    ],
)
def test_the_named_grids_are_the_papers(grid, count, settings, capsys, tmp_path):
    listed = commands(grid, capsys)
    assert len({command[-1] for command in listed}) == len(listed) == count
    first = [parsed(command) for command in listed[: len(settings)]]
    assert [(args.tau, getattr(args, "ent_coef", None)) for args in first] == settings
    assert len({args.exp_name for args in first}) == len(settings)
    assert not list(tmp_path.iterdir())


def test_narrowing_and_a_grid_of_flags(capsys):
    flags = "mujoco --tasks ant,Hopper-v4 --methods EAPO --seeds 1 3-4 --total-timesteps 1e5"
    runs = list(map(parsed, commands(f"{flags} --flags tau=0,0.1 anneal_lr=true,false", capsys)))
    assert len(runs) == 24
    assert {(a.env_id, a.seed, a.total_timesteps) for a in runs} == {
        (task, seed, 100_000) for task in ("Ant-v4", "Hopper-v4") for seed in (1, 3, 4)
    }
    assert {a.exp_name: (a.tau, a.anneal_lr) for a in runs} == {
        "eapo_anneal-lr=true_tau=0": (0, True),
        "eapo_anneal-lr=true_tau=0.1": (0.1, True),
        "eapo_anneal-lr=false_tau=0": (0, False),
        "eapo_anneal-lr=false_tau=0.1": (0.1, False),
    }


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--tasks Ant-v4", "name a grid"),
        ("mujoco --methods a2c", "a2c is not one of"),
        ("mujoco --seeds 5-1", "5-1"),
        ("mujoco --flags tau", "NAME=VALUE"),
        ("mujoco --flags seed=1,2", "--seeds"),
        ("mujoco --flags tau=0.01,1 -- --tau 0.3", "--tau is given for every run, but --flags"),
        ("mujoco --flags anneal_lr=true,false -- --no-anneal-lr", "--anneal-lr is given"),
        ("mujoco --flags total-timesteps=1e3,1e4 --total-timesteps 1e5", "--total-timesteps is"),
        ("mujoco -- --tau=0.3", "the method ppo_tau0.05 sets it"),
        ("mujoco --flags total-timesteps=1,000,000", "commas separate"),
        ("mujoco --seeds 1-1000000000", "over 100,000 runs"),
        ("mujoco --seeds 1-9999 --flags tau=1,2", "399,960 runs"),
        ("procgen --tasks Ant-v4", "not a procgen task"),
        ("--script absent.py --tasks Ant-v4", "absent.py"),
    ],
)
def test_a_bad_grid_is_refused(flags, cause, capsys):
    with pytest.raises(SystemExit, match=cause):
        commands(flags, capsys)


def test_values_keep_their_spaces_and_json_its_commas():
    typed = ("wandb-project-name=my proj, b", 'env_kwargs={"g": 9.8, "m": [1, 2]},{}')
    jobs = sweep.plan(sweep.Args("mujoco", None, ("ant",), ("eapo",), ("1",), flags=typed), [])
    runs = [parsed(job.command()) for job in jobs]
    assert [(args.env_kwargs, args.job.wandb_project_name) for args in runs] == [
        (options, name) for options in ({"g": 9.8, "m": [1, 2]}, {}) for name in ("my proj", "b")
    ]


@pytest.mark.parametrize(
    ("flag", "cause"), [("--tau=-1", "--tau -1 is not 0 or more"), ("--taw=1", "options: --taw")]
)
def test_a_job_that_fails_raises_its_cause_for_slurm(flag, cause, tmp_path):
    job = launch.Job([str(ROOT / "eapo_continuous.py"), flag], tmp_path / "run")
    job.prepare()
    with pytest.raises(RuntimeError, match=cause):
        job()


def test_old_results_never_pass_for_those_of_an_edited_script(tmp_path, capsys):
    (script := tmp_path / "mine.py").write_text("pass\n# ==================\n")
    flags = f"--script {script} --tasks Ant-v4 --seeds 1"
    assert run([*SWEEP, *flags.split()]).returncode == 0
    script.write_text("pass\n# ==================\nanother_tail = 1\n")
    assert commands(flags, capsys) == []
    script.write_text("another_method = 1\n# ==================\n")
    with pytest.raises(SystemExit, match=r"another version of mine\.py"):
        commands(flags, capsys)
    assert commands(f"{flags} --ignore-source", capsys) == []


@pytest.mark.parametrize(
    ("grid", "visible", "runs", "expected"),
    [
        ("mujoco", "3,5", 99, [("3", 4), ("5", 4)] * 2),
        ("mujoco", "3,5", 3, [("3", 6), ("5", 5), ("3", 5)]),
        ("procgen", "3,5", 99, [("3", 8), ("5", 8)]),
        ("mujoco", "", 99, [(None, 1)] * 16),
    ],
)
def test_gpus_and_cores_are_shared_out(grid, visible, runs, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2 if visible else 0)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(16)))
    assert sweep.pack(sweep.Args(grid), runs) == expected


def test_a_job_gets_its_gpu_its_threads_and_its_text_unchanged(tmp_path):
    (tmp_path / "echo.py").write_text(
        "import os, sys; print(os.getenv('CUDA_VISIBLE_DEVICES'), sys.argv[1:5])"
    )
    job = launch.Job(["echo.py", "--note", "$(date); 'x'"], tmp_path / "a run")
    job.prepare()
    job.start("3", 5)
    assert job.wait() == 0 and job.finished()
    assert job.log.read_text() == f"3 {['--num-threads', '5', '--note', '$(date); ' + repr('x')]}\n"
    assert shlex.split(str(job)) == job.command()


def test_failures_are_named_finished_runs_skipped_and_the_report_reads_the_rest(tmp_path):
    flags = "mujoco --tasks hopper --methods eapo --seeds 1 --total-timesteps 32 --flags tau=0.1,-1"
    result = run([*SWEEP, *flags.split(), *SWEEP_TINY])
    good, bad = (
        tmp_path / "runs" / f"eapo_tau={tau}" / "Hopper-v4" / "seed_1" for tau in (0.1, -1)
    )
    assert result.returncode == 1 and str(bad / "sweep.log") in result.stderr
    assert "-1 is not" in (bad / "sweep.log").read_text()
    assert config(good)["finished"]

    again = run([*SWEEP, *flags.split(), "--dry-run", *SWEEP_TINY])
    assert [shlex.split(line)[-1] for line in again.stdout.splitlines()] == [str(bad)]
    report.main([])
    text = (tmp_path / "report" / "report.md").read_text()
    assert f"| 1 | eapo | 1 | {rows(good)[-1]['eval/episodic_return']:#.3g} |" in text
    assert "eapo_tau=-1/Hopper-v4/seed_1: missing" in text


def test_an_interrupt_leaves_no_orphan_and_loses_no_run(tmp_path):
    grid = [
        "--script",
        ROOT / "ppo_baseline.py",
        "--tasks",
        "hopper",
        "--seeds",
        "1-3",
        "--jobs",
        "2",
    ]
    folders = [tmp_path / "runs" / "ppo_baseline" / "Hopper-v4" / f"seed_{n}" for n in (1, 2, 3)]
    with subprocess.Popen([*SWEEP, *grid, *SWEEP_TINY], start_new_session=True) as process:
        try:
            logs = [folder / "metrics.jsonl" for folder in folders[:2]]
            wait_until(lambda: all(log.exists() and log.stat().st_size for log in logs))
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 130
    with pytest.raises(ProcessLookupError):
        os.killpg(process.pid, 0)
    reached = [rows(folder)[-1]["global_step"] for folder in folders[:2]]
    assert [checkpoint(folder)["progress"]["global_step"] for folder in folders[:2]] == reached

    total = max(reached) + 16
    assert run([*SWEEP, *grid, "--total-timesteps", total, *SWEEP_TINY]).returncode == 0
    for folder in folders:
        assert [row["global_step"] for row in rows(folder)] == [*range(16, total + 1, 16), total]
