"""The report: which runs count, the statistics, and the files."""

import csv
import itertools
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import export
import report
from eapo_tools import paper, run_folders, scores, tables
from fake_runs import write_run
from support import ROOT, contents

PAPER_FLAGS = [{"tau": 0.02}, {"tau": 0.005}, {"ent_coef": 0.01}, {"ent_coef": 0.001}]
samples = st.lists(st.integers(-9, 9), min_size=1, max_size=7).map(np.array)


def load(roots, ignore_source=False):
    families, notes = run_folders.load(roots, ignore_source)
    return families["mujoco"], notes


def test_table_1s_means_give_its_normalised_scores(tmp_path):
    for (i, flags), game in itertools.product(enumerate(PAPER_FLAGS), paper.GAMES):
        write_run(tmp_path / "runs", f"m{3 - i}", game, 1, paper.TABLE_1[game][i][0], **flags)
    report.main([])
    with (tmp_path / "report" / "table1.csv").open() as file:
        header, *body = csv.reader(file)
    assert [title[:2] for title in header[1:]] == ["m3", "Pa", "m2", "Pa", "m1", "Pa", "m0", "Pa"]
    assert body[-1] == ["Normalised, 16 games", *np.repeat(["0.54", "0.51", "0.42", "0.38"], 2)]
    assert body[-2][:3] == ["starpilot", "54.33 (n=1)", "54.33 ± 3.41"]
    for name in "figure2", "figure2_wall_clock", "figure3", "table1", "procgen_iqm":
        with Image.open(tmp_path / "report" / f"{name}.png") as picture:
            assert picture.width >= 1000 and picture.convert("L").getextrema() == (0, 255)


def test_some_games_are_set_against_the_same_games_of_the_paper(tmp_path):
    write_run(tmp_path, "eapo", "maze", 1, 7.5)
    write_run(tmp_path, "eapo", "coinrun", 1, 10)
    *_, some, everything = tables.table_1(run_folders.load([tmp_path])[0]["procgen"])
    assert some[:3] == ["Normalised, 2 games: coinrun, maze", "0.75", "0.48"]
    assert everything[:3] == ["Normalised, 16 games", "", "0.54"]


def test_curves_have_the_mean_and_standard_error_over_seeds(tmp_path):
    for seed, (score, rows) in enumerate([(10, 10), (20, 15), (60, 20)]):
        write_run(tmp_path, "eapo", "Ant-v4", seed, score, rows=rows)
    runs = load([tmp_path])[0]["eapo"]["Ant-v4"]
    for metric in run_folders.TEST, run_folders.TRAINING:
        curve = scores.mean_curve(runs, metric)
        assert curve.mean == pytest.approx(30 * curve.steps / 1000, rel=0.01)
        assert (curve.error[-1], curve.seconds[-1]) == pytest.approx(((700 / 3) ** 0.5, 90))


def test_different_settings_are_never_averaged(tmp_path):
    write_run(tmp_path, "a", "Ant-v4", 1, 1)
    write_run(tmp_path, "a", "Ant-v4", 2, 1, tau=0.1)
    write_run(tmp_path, "b", "Ant-v4", 1, 1)
    write_run(tmp_path, "b", "Hopper-v4", 1, 1, total=2000)
    write_run(tmp_path, "c", "Ant-v4", 1, 1, num_threads=7)
    write_run(tmp_path, "c", "Ant-v4", 2, 1, track=True)
    write_run(tmp_path, "c", "Hopper-v4", 1, 1, entropy_gamma=0.999)
    write_run(tmp_path, "c", "Hopper-v4", 1, 1, entropy_gamma=0.999, folder="rerun")
    methods, notes = load([tmp_path, tmp_path / "c"])
    assert {name: [len(runs) for runs in tasks.values()] for name, tasks in methods.items()} == {
        "a [tau=0.05]": [1],
        "a [tau=0.1]": [1],
        "b [total_timesteps=1000]": [1],
        "b [total_timesteps=2000]": [1],
        "c": [2, 1],
    }
    assert "c on Hopper-v4: missing seeds 2" in notes
    assert sum("repeats the seed" in note for note in notes) == 1


def test_an_edited_script_is_another_method(tmp_path, monkeypatch):
    write_run(tmp_path, "a", "Ant-v4", 1, 1)
    monkeypatch.setattr("eapo_continuous.METHOD", "edited")
    write_run(tmp_path, "a", "Ant-v4", 2, 1)
    assert len(load([tmp_path])[0]) == 2
    assert list(load([tmp_path], ignore_source=True)[0]) == ["a"]


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    "flags", [{}, {"anneal_lr": True}, {"anneal_tau": True}, {"horizon_growth": 2.0}]
)
def test_an_extended_run_is_another_method_if_it_has_a_schedule(flags, tmp_path):
    _, extended = (write_run(tmp_path, "a", "Ant-v4", seed, 1, **flags) for seed in (1, 2))
    edit_config(extended, lambda config: config["totals"].insert(0, 500))
    assert len(load([tmp_path])[0]) == (2 if flags else 1)


def test_a_run_without_a_schedule_flag_had_no_such_schedule(tmp_path):
    _, older = (write_run(tmp_path, "a", "Ant-v4", seed, 1) for seed in (1, 2))
    edit_config(older, lambda config: config["settings"].remove("horizon_growth"))
    assert list(load([tmp_path])[0]) == ["a"]


def test_damaged_and_unfinished_runs_are_named_and_left_out(tmp_path):
    logs = [write_run(tmp_path, "a", "Ant-v4", seed, 1) / "metrics.jsonl" for seed in range(6)]
    text = logs[0].read_text()
    logs[0].write_text(text + '{"global_st')
    logs[1].write_text(text[: len(text) // 2])
    logs[2].write_text("\0\0\n" + text)
    logs[3].with_name("config.json").write_text("{")
    logs[4].write_text(text[:-9])
    logs[5].write_text("[]\n")
    methods, notes = load([tmp_path])
    assert [run.seed for run in methods["a"]["Ant-v4"]] == [0]
    causes = ["unfinished", "line 1", "damaged", "no final evaluation", "damaged"]
    for note, log, cause in zip(notes, logs[1:], causes, strict=True):
        assert note.startswith(str(log.parent)) and cause in note


def test_the_same_input_gives_the_same_files_and_names_stay_text(tmp_path):
    for name, seed in itertools.product(["=1+1", "_$a^|<b>$"], [1, 2, 3]):
        write_run(tmp_path / "runs", name, "Ant-v4", seed, seed**2)
    report.main([])
    first = contents(tmp_path / "report")
    report.main([])
    assert contents(tmp_path / "report") == first
    assert r"| \_\$a^\|\<b\>\$ |" in (tmp_path / "report" / "report.md").read_text()
    assert "Ant-v4,'=1+1,1k,3," in (tmp_path / "report" / "mujoco_returns.csv").read_text()


def test_an_export_gives_the_same_curves_and_never_replaces_a_run(tmp_path):
    folder = write_run(tmp_path / "runs", "a", "maze", 1, 7, total=5000, rows=500)
    export.export(tmp_path / "runs", tmp_path / "small")
    full, small = (
        run_folders.load([tmp_path / name])[0]["procgen"]["a"]["maze"][0]
        for name in ("runs", "small")
    )
    assert len(full.curves[run_folders.TRAINING]) == 50
    for metric, curve in full.curves.items():
        assert small.curves[metric] == pytest.approx(curve, abs=1e-3)
    (folder / "checkpoint.pt").touch()
    with pytest.raises(SystemExit, match="full run"):
        export.export(tmp_path / "runs", tmp_path / "runs")


@pytest.mark.parametrize("eapo", ["eapo", "eapo_tuned"])  # these two share an exp_name
def test_format_1_folders_are_read(eapo):
    folders = [ROOT / "tests" / "format_1" / name for name in (eapo, "eapo_procgen", "ppo", "sac")]
    families, notes = run_folders.load(folders)
    methods, procgen = families["mujoco"], families["procgen"]
    assert (list(methods), notes) == (["eapo_continuous", "ppo_baseline", "sac_baseline"], [])
    assert list(procgen) == ["eapo_procgen"]


@given(samples, samples)
def test_the_interquartile_mean_is_the_mean_of_the_middle_half(x, y):
    pooled = np.sort(np.r_[np.repeat(x, 4 * len(y)), np.repeat(y, 4 * len(x))])
    expected = pooled[len(pooled) // 4 : -len(pooled) // 4].mean()
    assert scores.interquartile_mean({"a": x, "b": y}).value == pytest.approx(expected, abs=1e-9)


@given(samples, samples, samples)
def test_the_probability_of_being_better_counts_pairs_within_shared_tasks(x, y, z):
    def chance(first, second):
        return np.mean([(a > b) + (a == b) / 2 for a in first for b in second])

    estimate = scores.probability_better({"a": x, "b": y, "c": z}, {"a": y, "b": z})
    assert estimate.value == pytest.approx((chance(x, y) + chance(y, z)) / 2)


def test_the_interval_is_a_bootstrap_within_each_task():
    rng = np.random.default_rng(0)
    data = {"a": rng.normal(0, 1, 10), "b": rng.normal(3, 1, 10)}
    draws = np.sort(np.hstack([rng.choice(x, (20_000, 10)) for x in data.values()]))
    expected = np.percentile(draws[:, 5:15].mean(1), [2.5, 97.5])
    assert scores.interquartile_mean(data)[1:] == pytest.approx(expected, abs=0.04)
    assert scores.interquartile_mean({"a": np.zeros(4), "b": np.ones(4)}) == (0.5, 0.5, 0.5)
    assert np.isnan(scores.interquartile_mean({"a": np.ones(1)}).low)
