"""--track, with the real client: offline, and against a stand-in server."""

import json
import os
import re
import shutil
import signal
import struct
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import wandb
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from support import EAPO, ROOT, checkpoint, config, every_experiment, rows, run, wait_until
from wandb_server import Server

BLOCK = 32768


def records(folder, kind):
    """A .wandb file is a 7-byte header, then chunks that never cross a block boundary."""
    for path in sorted(folder.glob("wandb/offline-run-*/*.wandb")):
        data, at, pending = path.read_bytes(), 7, b""
        while at + 7 <= len(data):
            if -at % BLOCK < 7:
                at += -at % BLOCK
            _, length, chunk_type = struct.unpack_from("<IHB", data, at)
            pending += data[at + 7 : at + 7 + length]
            at += 7 + length
            if chunk_type in (1, 4):  # a whole record, or the end of one
                record, pending = Record.FromString(pending), b""
                if record.HasField(kind):
                    yield getattr(record, kind)


def history(folder):
    for record in records(folder, "history"):
        row = {
            item.key or ".".join(item.nested_key): json.loads(item.value_json)
            for item in record.item
        }
        yield {key: value for key, value in row.items() if not key.startswith("_")}


@pytest.fixture(autouse=True)
def private_wandb_folders(tmp_path, monkeypatch):
    for name in "WANDB_DATA_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR":
        monkeypatch.setenv(name, str(tmp_path / "wandb_home"))
    yield
    wandb.teardown()


@every_experiment
def test_wandb_gets_the_config_the_code_and_every_row(experiment, tmp_path):
    folder = experiment.train(tmp_path / "run", "--track", "--num-evals", 1, "--gamma", 0.9)
    assert list(history(folder)) == rows(folder)
    started = next(records(folder, "run"))
    assert {item.key: item.value_json for item in started.config.update}["gamma"] == "0.9"
    assert ("*", "global_step") in [(m.glob_name, m.step_metric) for m in records(folder, "metric")]
    (code,) = records(folder, "artifact")
    assert [entry.path for entry in code.manifest.contents] == [config(folder)["script"]]


def test_seeds_share_a_group_and_settings_do_not(tmp_path):
    groups = [
        next(records(EAPO.train(tmp_path / str(i), "--track", flag), "run")).run_group
        for i, flag in enumerate(["--seed=1", "--seed=2", "--tau=0.1"])
    ]
    assert groups[0] == groups[1] != groups[2]


def test_a_crash_and_a_resume_make_one_run_with_each_row_once(tmp_path, monkeypatch):
    folder = tmp_path / "run"
    flags = ["--track", "--env-id", "toy_envs:Endless-v0", "--total-timesteps", 144]
    flags += ["--num-evals", 3, "--eval-max-steps", 5]
    with monkeypatch.context() as patch:
        patch.setenv("TOY_FAULT", "reward:44")
        EAPO.refusal(folder, *flags)
    assert len(rows(folder)) > len(list(history(folder))) > 0
    assert run(EAPO.command("--run-dir", folder, *flags)).returncode == 0
    assert list(history(folder)) == rows(folder)
    assert {record.run_id for record in records(folder, "run")} == {config(folder)["run_id"]}


@pytest.fixture
def server(monkeypatch):
    with Server() as server:
        threading.Thread(target=server.serve_forever).start()
        monkeypatch.setenv("WANDB_MODE", "online")
        monkeypatch.setenv("WANDB_BASE_URL", server.url)
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        yield server
        server.shutdown()


def received(server):
    return [json.loads(line)["global_step"] for line in server.history]


def test_an_online_resume_sends_only_the_rows_that_the_server_lacks(server):
    for track, total in ("--track", 32), ("--no-track", 48), ("--track", 64):
        result = run(EAPO.command("--run-dir", "run", track, "--total-timesteps", total))
        assert result.returncode == 0, result.stderr
    assert received(server) == [16, 32, 48, 64]


def test_sigterm_to_wandbs_process_too_saves_and_exits_with_143(server, tmp_path):
    """Slurm signals every process of a job."""
    flags = ["--run-dir", "run", "--track", "--checkpoint-seconds", 0, "--env-id", "Pendulum-v1"]
    command, folder = EAPO.command(*flags, "--total-timesteps", 1e9), tmp_path / "run"
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: server.history or process.poll())
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            assert children
            for pid in *children, process.pid:
                os.kill(int(pid), signal.SIGTERM)
            output = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert process.returncode == 143 and "Traceback" not in output, output
    step = checkpoint(folder)["progress"]["global_step"]
    assert rows(folder)[-1]["global_step"] == step
    assert run(EAPO.command(*flags, "--total-timesteps", step + 16)).returncode == 0
    assert received(server) == list(range(16, step + 17, 16))


def test_the_video_reaches_wandb(tmp_path):
    folder = EAPO.train(tmp_path / "run", "--track", "--capture-video", "--env-id", "Pendulum-v1")
    last = list(history(folder))[-1]
    assert (last["video._type"], last["global_step"]) == ("video-file", 48)


def test_wandbs_agent_runs_the_documented_sweep(server, tmp_path, monkeypatch):
    """The stand-in server plays the search, and asks for one tiny run."""
    text = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/sweeps.md").read_text(), re.S)[1]
    documented = yaml.safe_load(text)
    shutil.copy(ROOT / documented["program"], tmp_path)
    chosen = {
        name: each.get("value", each.get("max", each.get("values", [None])[0]))
        for name, each in documented["parameters"].items()
    }
    chosen |= {"total_timesteps": 16, "num_envs": 2, "num_steps": 8, "eval_episodes": 1}
    chosen |= {"eval_max_steps": 5, "run_dir": "run"}
    server.sweep_config = text
    server.commands = [{"type": "run", "run_id": "trial1", "program": documented["program"]}]
    server.commands[0]["args"] = {name: {"value": value} for name, value in chosen.items()}
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    result = run([sys.executable, "-m", "wandb", "agent", "--count=1", "lab/eapo/s1"], timeout=120)
    assert result.returncode == 0, result.stderr
    assert config(tmp_path / "run")["args"]["tau"] == chosen["tau"], result.stderr
    assert server.run["name"] == "trial1"
    assert documented["metric"]["name"] in json.loads(server.history[-1])
