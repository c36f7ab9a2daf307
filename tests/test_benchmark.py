"""The benchmark's arithmetic and wiring. Nothing here depends on how fast the machine is."""

import json

import numpy as np
import pytest

import benchmark
from eapo_tools import peers
from support import COMMON, EAPO, over, rows
from toy_envs import scripted


def test_the_first_row_and_the_evaluation_stay_out_of_the_rate():
    split = {"time/simulator": 0.5, "time/rollout": 0.75}
    log = [
        {"global_step": 100, "time/elapsed": 30, "charts/SPS": 3.3} | split,
        {"global_step": 200, "time/elapsed": 31, "charts/SPS": 100} | split,
        {"global_step": 300, "time/elapsed": 35, "charts/SPS": 25} | split,
        {"global_step": 300, "time/elapsed": 42, "eval/episodic_return": 0},
    ]
    result = benchmark.summarise(log, seconds=45)
    assert (result["steps/s"], result["evaluation s"], result["start-up s"]) == (40, 7, 30.5)
    assert [result[f"{part} %"] for part in ("simulator", "acting", "updating")] == [20, 10, 70]


def test_the_adapter_gives_stable_baselines3_final_observations_and_no_fillers(tmp_path):
    pool = peers.PoolAdapter(scripted([(1, True)], [(2, False)]), peers.Stopwatch(tmp_path, 1))
    pool.reset()
    obs, _, ended, infos = pool.step(np.zeros((2, 1)))
    assert (obs[:, 0].tolist(), ended.tolist()) == ([0, 1], [True, False])
    assert infos[0]["terminal_observation"][0] == 1 and infos[0]["TimeLimit.truncated"]
    assert pool.step(np.zeros((2, 1)))[1].tolist() == [11, 2]


@over("eapo", "eapo_procgen", "discrete", "trpo", "sac")
@pytest.mark.parametrize("peer", ["sb3", "simulator"])
def test_each_peer_takes_the_scripts_flags(experiment, peer, tmp_path, monkeypatch):
    monkeypatch.setattr("sac_baseline.STEPS_PER_ROW", 16)
    peers.main(peer, experiment.script.__name__, *experiment.argv("--run-dir", "run"))
    assert [row["global_step"] for row in rows(tmp_path / "run")] == [16, 32, 48]


def test_a_case_runs_through_the_real_command_lines(tmp_path, monkeypatch, capsys):
    case = benchmark.Case(f"eapo_continuous {COMMON} {EAPO.flags}", thorough=True)
    monkeypatch.setattr(benchmark, "CASES", {"ant": case})
    benchmark.main(["--rows", "2", "--sb3-threads", "1", "--out", "speed.json"])
    ours, _, sb3, _ = json.loads((tmp_path / "speed.json").read_text())["results"]
    assert sb3["ours ÷ this"] == pytest.approx(ours["steps/s"] / sb3["steps/s"])
    assert ours["rows"] == sb3["rows"] == 2
    assert ours["RAM GB"] > 0.1 and ours["evaluation s"] and ours["resume s"]
    assert "| ant | sb3 on 1 |" in capsys.readouterr().out
