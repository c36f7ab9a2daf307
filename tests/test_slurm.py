"""The sweep against a real Slurm: a private one-node cluster on the loopback interface."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

from support import SWEEP, SWEEP_TINY, checkpoint, config, rows, run, wait_until

pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not all(map(shutil.which, ["slurmctld", "slurmd", "munged", "sbatch"])),
    reason="needs root and Debian's slurmctld, slurmd, slurm-client and munge",
)

CONFIGURATION = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser=root
AuthInfo=socket={home}/munge.socket,cred_expire=5
StateSaveLocation={home}
SlurmdSpoolDir={home}
SlurmctldPidFile={home}/slurmctld.pid
SlurmdPidFile={home}/slurmd.pid
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
KillWait=5
MpiDefault=none
MailProg=/bin/true
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 RealMemory=8000
PartitionName=main Nodes=ALL Default=YES
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@pytest.fixture
def cluster(monkeypatch):
    with tempfile.TemporaryDirectory() as folder:
        home, ports = Path(folder), [free_port(), free_port()]
        host = socket.gethostname().split(".")[0]
        (home / "slurm.conf").write_text(CONFIGURATION.format(host=host, ports=ports, home=home))
        (home / "key").write_bytes(os.urandom(64))
        monkeypatch.setenv("SLURM_CONF", str(home / "slurm.conf"))
        munge = f"munged -F -f --socket={home}/munge.socket --key-file={home}/key"
        munge += f" --pid-file={home}/munge.pid --seed-file={home}/seed"
        daemons = [subprocess.Popen(munge.split())]
        try:
            wait_until((home / "munge.socket").exists)
            daemons += [subprocess.Popen([name, "-D"]) for name in ("slurmctld", "slurmd")]
            wait_until(lambda: run(["sinfo", "-h", "-o", "%t"]).stdout.strip() == "idle", 30)
            yield
            run(["scancel", "--me"])
            wait_until(lambda: not queue())
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait()


def queue():
    return run(["squeue", "-h", "-r", "-o", "%i"]).stdout.split()


def test_preempted_and_timed_out_jobs_are_requeued_and_resume(cluster, tmp_path, monkeypatch):
    """The task idles while a file exists, so the runs last exactly as long as the test needs."""
    monkeypatch.setenv("TOY_BRAKE", str(brake := tmp_path / "brake"))
    brake.touch()
    flags = "mujoco --methods eapo --tasks toy_envs:Endless-v0 --seeds 1 2 --total-timesteps 3200"
    flags += " --slurm --gpus-per-run 0 --cpus-per-run 1 --mem-gb 3"
    command = [*SWEEP, *flags.split(), *SWEEP_TINY, "--eval-max-steps", "5"]
    folders = [tmp_path / "runs" / "eapo" / "toy_envs%3AEndless-v0" / f"seed_{n}" for n in (1, 2)]

    def starts():
        logs = [folder / "sweep.log" for folder in folders]
        return [log.exists() and log.read_text().count(" on cpu") for log in logs]

    def interrupt(*how):
        expected = [count + 1 for count in starts()]
        time.sleep(2)
        for job in jobs:
            assert run([*how, job]).returncode == 0
        wait_until(lambda: starts() == expected)

    with subprocess.Popen(command) as first:
        try:
            wait_until(lambda: starts() == [1, 1])
        finally:
            first.kill()  # as when a login shell dies: the array carries on
    jobs = queue()
    assert len(jobs) == 2 and all("_" in job for job in jobs)
    with subprocess.Popen(command) as second:
        try:
            interrupt("scontrol", "requeue")
            saved = [checkpoint(folder)["progress"]["global_step"] for folder in folders]
            interrupt("scancel", "--signal=USR2")  # the warning before the time limit
            assert sorted(queue()) == sorted(jobs)
            brake.unlink()
            assert second.wait(120) == 0
        finally:
            second.send_signal(signal.SIGINT)
    for folder, step in zip(folders, saved, strict=True):
        log = (folder / "sweep.log").read_text()
        assert step > 0 and f"from step {step:,} on cpu" in log
        assert log.count("stopped;") == 2  # it saved both times
        assert [row["global_step"] for row in rows(folder)] == [*range(16, 3201, 16), 3200]
        assert config(folder)["finished"]


def test_a_failed_run_is_a_failed_job(cluster):
    flags = "mujoco --methods eapo --tasks hopper --seeds 1 --flags tau=-1"
    flags += " --slurm --gpus-per-run 0 --cpus-per-run 1 --mem-gb 3"
    result = run([*SWEEP, *flags.split()])
    assert result.returncode == 1 and "--tau -1 is not 0 or more" in result.stderr
    assert run(["squeue", "-h", "-t", "all", "-o", "%T"]).stdout.split() == ["FAILED"]
