"""--track, with the real client, offline."""

import json
import struct

import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from support import EAPO, config, every_experiment, rows, run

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


def test_an_online_resume_sends_the_rows_that_the_server_lacks(tmp_path, monkeypatch):
    folder = EAPO.train(tmp_path / "run")
    monkeypatch.setattr(wandb.Run, "offline", False)
    monkeypatch.setattr(wandb.Run, "step", 2)
    EAPO.train(folder, "--track", "--total-timesteps", 64)
    assert [row["global_step"] for row in history(folder)] == [48, 64]


def test_the_video_reaches_wandb(tmp_path):
    folder = EAPO.train(tmp_path / "run", "--track", "--capture-video", "--env-id", "Pendulum-v1")
    last = list(history(folder))[-1]
    assert (last["video._type"], last["global_step"]) == ("video-file", 48)
