"""Runs a sweep's jobs, as local processes or as a Slurm array."""

import dataclasses
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import submitit

from .scripts import method_hash


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def flag_names(words: list[str]) -> set[str]:
    """As in config.json: anneal_lr for --no-anneal-lr or --anneal-lr=true."""
    flags = (word.partition("=")[0].replace("-", "_") for word in words if word.startswith("--"))
    return {flag[2:].removeprefix("no_") for flag in flags}


@dataclasses.dataclass
class Job:
    """One run. To submitit it is a function that can be checkpointed and requeued."""

    arguments: list[str]  # the script and its flags
    folder: Path

    def __str__(self) -> str:
        return shlex.join(self.command())

    def command(self, *options: str) -> list[str]:
        script, *flags = self.arguments
        return [sys.executable, script, *options, *flags, "--run-dir", str(self.folder)]

    @property
    def log(self) -> Path:
        return self.folder / "sweep.log"

    @property
    def receipt(self) -> Path:
        """Holds the flags with which the run last succeeded."""
        return self.folder / "sweep.done"

    def finished(self) -> bool:
        return self.receipt.exists() and self.receipt.read_text() == shlex.join(self.arguments[1:])

    def failure(self) -> str:
        """The log's last line, or the text of the box in which tyro refused the flags."""
        text = self.log.read_text(errors="replace").strip()
        cause = text.rpartition("╭")[2].split("├")[0] if "╯" in text[-8:] else text.split("\n")[-1]
        cause = " ".join(re.sub(r"[─│╮╰╯]|\x1b\[[\d;]*m", " ", cause).split())
        return f"FAILED {self.folder}: {cause}\n  log: {self.log}"

    @property
    def plan(self) -> Path:
        """Holds the script's hash and the flags with which the run began."""
        return self.folder / "sweep.json"

    def has_results(self) -> bool:
        metrics = self.folder / "metrics.jsonl"
        return self.receipt.exists() or (metrics.exists() and metrics.stat().st_size > 0)

    def refuse_stale_results(self, ignore_source: bool) -> None:
        """A script refuses a setting that has changed, but keeps one that is now left out."""
        if not self.has_results():
            return
        script, config = Path(self.arguments[0]), self.folder / "config.json"
        began = json.loads(self.plan.read_text()) if self.plan.exists() else {}
        if began.get("source") != method_hash(script) and not ignore_source:
            raise ValueError(
                f"{self.folder} is from another version of {script.name}. Choose a new --out, "
                "or add --ignore-source if the change is harmless"
            )
        settings = json.loads(config.read_text())["settings"] if config.exists() else []
        earlier = shlex.split(self.receipt.read_text()) if self.receipt.exists() else []
        dropped = flag_names(began.get("flags", []) + earlier) - flag_names(self.arguments)
        if dropped := dropped & {*settings, "total_timesteps"}:
            flag = f"--{min(dropped).replace('_', '-')}"
            raise ValueError(f"{self.folder} was given {flag}. Give it again, or a new --out")

    def prepare(self) -> None:
        """The plan also tells the report that this run is due."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.log.touch()
        if not self.has_results():
            script, *flags = self.arguments
            self.plan.write_text(json.dumps({"source": method_hash(Path(script)), "flags": flags}))

    def start(self, gpu: str | None, threads: int) -> None:
        environment = os.environ | ({"CUDA_VISIBLE_DEVICES": gpu} if gpu else {})
        command = self.command("--num-threads", str(threads))
        with self.log.open("a") as log:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )

    def wait(self) -> int:
        if self.process.wait() == 0:
            self.receipt.write_text(shlex.join(self.arguments[1:]))
        return self.process.returncode

    def __call__(self) -> None:
        # Slurm's warning goes to every process. The run inherits this mask, or it would die of it.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR2])
        self.start(None, usable_cores())
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGUSR2])
        if abs(self.wait()) in (signal.SIGTERM, 128 + signal.SIGTERM):
            time.sleep(300)  # preempted: stay alive until Slurm requeues or kills the job
        if self.process.returncode:
            raise RuntimeError(self.failure())  # so that Slurm records the job as failed

    def checkpoint(self) -> submitit.helpers.DelayedSubmission:
        """Called from submitit's signal handler, shortly before the time limit."""
        if self.process.returncode is None:
            self.process.terminate()
            os.waitpid(self.process.pid, 0)  # the interrupted wait() still holds Popen's lock
        return submitit.helpers.DelayedSubmission(Job(self.arguments, self.folder))


def run_locally(
    jobs: list[Job], places: list[tuple[str | None, int]], report: Callable[[Job], None]
) -> None:
    waiting, running = list(jobs), dict[int, Job]()
    try:
        while waiting or running:
            for i, place in enumerate(places):
                if i in running and running[i].process.poll() is not None:
                    running[i].wait()
                    report(running.pop(i))
                if i not in running and waiting:
                    waiting[0].start(*place)
                    running[i] = waiting.pop(0)
            time.sleep(0.1)
    finally:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # let every run save
        for job in running.values():
            job.process.terminate()
        for job in running.values():
            job.wait()


@dataclasses.dataclass
class Slurm:
    partition: str | None = None
    """the Slurm partition"""
    timeout_min: int = 240
    """the time limit, at which a run saves and is requeued"""
    gpus_per_run: int = 1
    """0 trains on the CPU"""
    cpus_per_run: int = 8
    """cores for the simulator"""
    mem_gb: int = 16
    """memory for each run"""
    sbatch: tuple[str, ...] = ()
    """further sbatch options, such as account=lab qos=low"""


def queued_ids() -> set[str]:
    """squeue, unlike the sacct that submitit asks, works on a cluster with no accounting."""
    command = ["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"]
    while (listing := subprocess.run(command, stdout=subprocess.PIPE, text=True)).returncode:
        time.sleep(30)  # the controller is restarting
    return set(listing.stdout.split())


def submit(jobs: list[Job], slurm: Slurm, logs: Path) -> list[str]:
    executor = submitit.SlurmExecutor(logs, max_num_timeout=1000)
    tools = shlex.quote(str(Path(__file__).parents[1]))  # the job unpickles a Job from here
    options = (option.partition("=") for option in slurm.sbatch)
    executor.update_parameters(
        job_name="eapo",
        partition=slurm.partition,
        time=slurm.timeout_min,
        signal_delay_s=min(90, 15 * slurm.timeout_min),
        gpus_per_node=slurm.gpus_per_run or None,
        cpus_per_task=slurm.cpus_per_run,
        srun_args=[f"--cpus-per-task={slurm.cpus_per_run}"],
        mem=f"{slurm.mem_gb}G",
        setup=[f"export PYTHONPATH={tools}${{PYTHONPATH:+:$PYTHONPATH}}"],
        additional_parameters={"requeue": True}
        | {name: value or True for name, _, value in options},
    )
    try:
        return [submitted.job_id for submitted in executor.submit_array(jobs)]
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"Slurm refused the jobs: {error}") from error


def run_on_slurm(jobs: list[Job], slurm: Slurm, logs: Path, report: Callable[[Job], None]) -> None:
    """Jobs that an earlier sweep left in the queue are watched, not submitted again."""
    if not shutil.which("sbatch"):
        raise ValueError("--slurm needs sbatch, which is not on the PATH")
    queue, watched, new = queued_ids(), {}, []
    for job in jobs:
        ticket = job.folder / "sweep.slurm"
        if ticket.exists() and (job_id := ticket.read_text()) in queue:
            watched[job_id] = job
        else:
            new.append(job)
    try:
        for job_id, job in zip(submit(new, slurm, logs) if new else [], new, strict=True):
            watched[job_id] = job
            (job.folder / "sweep.slurm").write_text(job_id)
        print(f"{len(watched)} jobs in the queue; Slurm's logs are in {logs}", file=sys.stderr)
        while watched:
            time.sleep(5)
            for job_id in sorted(watched.keys() - queued_ids()):
                report(watched.pop(job_id))
    except KeyboardInterrupt:
        subprocess.run(["scancel", *watched])  # sends SIGTERM, so each run saves
        raise
