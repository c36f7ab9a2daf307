"""The report: which runs count, how they are ranked, and the files."""

import csv
import itertools
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import report
from eapo_tools import methods, paper, run_folders, scores, tables
from fake_runs import families_in, write_run
from support import ROOT, contents

PAPER_FLAGS = [{"tau": 0.02}, {"tau": 0.005}, {"ent_coef": 0.01}, {"ent_coef": 0.001}]


def load(roots, ignore_source=False):
    families, notes = families_in(roots, ignore_source=ignore_source)
    return families["mujoco"], [*notes, *methods.gaps(families["mujoco"])]


def read_csv(name):
    with open(f"report/{name}.csv", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def page():
    return Path("report/report.md").read_text()


@pytest.fixture
def no_figures(monkeypatch):
    """test_figures.py looks at them."""
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda *_, **__: None)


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
    *_, some, everything = tables.table_1(families_in([tmp_path])[0]["procgen"])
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
    found, notes = load([tmp_path, tmp_path / "c"])
    assert {name: [len(runs) for runs in tasks.values()] for name, tasks in found.items()} == {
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
    found, notes = load([tmp_path])
    assert [run.seed for run in found["a"]["Ant-v4"]] == [0]
    causes = ["unfinished", "line 1", "damaged", "no final evaluation", "damaged"]
    for note, log, cause in zip(notes, logs[1:], causes, strict=True):
        assert note.startswith(str(log.parent)) and cause in note


def test_the_same_input_gives_the_same_files_and_names_stay_text(tmp_path):
    for name, seed in itertools.product(["=1+1", "_$a^|<b>$"], [1, 2, 3]):
        write_run(tmp_path / "runs", name, "Ant-v4", seed, seed**2)
    report.main(["--formats", "pdf", "svg"])
    first = contents(tmp_path / "report")
    report.main(["--formats", "pdf", "svg"])
    assert contents(tmp_path / "report") == first
    assert r"| \_\$a^\|\<b\>\$ |" in (tmp_path / "report" / "report.md").read_text()
    assert "Ant-v4,'=1+1,1k,3," in (tmp_path / "report" / "mujoco_returns.csv").read_text()


@pytest.mark.parametrize("eapo", ["eapo", "eapo_tuned"])  # these two share an exp_name
def test_format_1_folders_are_read(eapo):
    folders = [ROOT / "tests" / "format_1" / name for name in (eapo, "eapo_procgen", "ppo", "sac")]
    families, notes = families_in(folders)
    found, procgen = families["mujoco"], families["procgen"]
    assert (list(found), notes) == (["eapo_continuous", "ppo_baseline", "sac_baseline"], [])
    assert list(procgen) == ["eapo_procgen"]


def test_a_run_from_before_a_flag_pools_with_one_that_leaves_it_off(tmp_path):
    write_run(tmp_path, "a", "Ant-v4", 1, 1)
    write_run(tmp_path, "a", "Ant-v4", 2, 1, kl_limit=None, critic_norm=False)
    found, notes = load([tmp_path])
    assert (list(found), notes) == (["a"], [])


def test_a_stray_file_hides_no_run(tmp_path):
    write_run(tmp_path, "a", "Ant-v4", 1, 1)
    for name in "sweep.log", "config.json":
        (tmp_path / name).write_text("mine")
    found, notes = load([tmp_path])
    assert (list(found), notes) == (["a"], [])


def write_grid(root, seeds=3):
    """The return is 100 less 100 |tau - 0.1|, less 1 with the longer horizon, plus the seed."""
    for tau, gamma, seed in itertools.product([0.01, 0.1, 0.3], [0.9, 0.99], range(seeds)):
        name = f"eapo_entropy-gamma={gamma}_tau={tau}"
        score = 100 - 100 * abs(tau - 0.1) - (gamma == 0.99) + seed
        write_run(root / "runs", name, "CheetahRun-v1", seed, score, tau=tau, entropy_gamma=gamma)


def test_settings_are_ranked_by_the_flags_that_vary(tmp_path, no_figures):
    write_grid(tmp_path)
    report.main([])
    assert (
        "| Rank | entropy_gamma | tau | Seeds | IQM | Mean | Runs | P(better) |\n"
        "| --- | --- | --- | --- | --- | --- | --- | --- |\n"
        "| 1 | 0.9 | 0.1 | 3 | 101 | 101 | 100; 101; 102 | baseline |\n"
        "| 2 | 0.99 | 0.1 | 3 | 100 | 100 | 99.0; 100; 101 | 0.222 |\n"
        "| 3 | 0.9 | 0.01 | 3 | 92.0 | 92.0 | 91.0; 92.0; 93.0 | 0 |\n"
    ) in page()
    ranked = read_csv("mujoco_ranking")
    assert [float(row["IQM"]) for row in ranked] == [101, 100, 92, 91, 81, 80]
    assert {row["Baseline"] for row in ranked} == {"\u03b3_H=0.9, \u03c4=0.1"}


def test_the_tidy_csv_has_a_row_for_each_run(tmp_path, no_figures):
    write_grid(tmp_path)
    report.main(["--metrics", "approx_kl"])
    table = read_csv("runs")
    assert len(table) == 18
    for row in table:
        tau, longer = float(row["tau"]), row["entropy_gamma"] == "0.99"
        expected = 100 - 100 * abs(tau - 0.1) - longer + int(row["seed"])
        assert float(row["eval/episodic_return"]) == pytest.approx(expected)
        assert (row["losses/approx_kl"], row["finished"]) == ("10", "True")
        assert Path(row["folder"], "config.json").exists()


@pytest.mark.parametrize(
    "name", ["entropy_gamma=0.9, tau=0.01", "*0.9_tau=0.01", "\u03b3_H=0.9, *0.01"]
)
def test_comparisons_are_with_the_named_baseline(name, tmp_path, no_figures):
    write_grid(tmp_path, seeds=5)
    report.main(["--baseline", name])
    ranked = read_csv("mujoco_ranking")
    assert [row["P(better)"] for row in ranked] == ["1", "1", "", "0.32", "0", "0"]
    assert float(ranked[0]["IQM from"]) < 102 < float(ranked[0]["IQM to"])
    assert 0.5 < float(ranked[0]["P from"]) < 0.9


def test_only_equal_tasks_and_budgets_are_ranked_together(tmp_path, no_figures):
    for name, total, tasks in [("a", 1000, 2), ("b", 1000, 2), ("long", 5000, 2), ("one", 1000, 1)]:
        for task in paper.MUJOCO_TASKS[:tasks]:
            write_run(tmp_path / "runs", name, task, 1, 4079 * len(name) + (name == "b"), total)
    report.main([])
    ranked = read_csv("mujoco_ranking")
    fields = itertools.groupby(ranked, lambda row: row["Ranking"])
    assert {title: [row["Method"] for row in rows] for title, rows in fields} == {
        "Ant-v4, HalfCheetah-v4 at 1k steps": ["b", "a"],
        "Ant-v4, HalfCheetah-v4 at 5k steps": ["long"],
        "Ant-v4 at 1k steps": ["one", "b", "a"],
        "Ant-v4 at 5k steps": ["long"],
        "HalfCheetah-v4 at 1k steps": ["b", "a"],
        "HalfCheetah-v4 at 5k steps": ["long"],
    }
    assert float(ranked[1]["Mean"]) == pytest.approx((1 + 4079 / 7337) / 2)


def test_the_units_of_a_new_task_do_not_decide_the_ranking(tmp_path, no_figures):
    returns = {"a": [2e-4, 2e-4, 0], "b": [2e-5, 1e-4, 9e6]}
    for name, (i, task) in itertools.product(returns, enumerate(["A-v0", "B-v0", "C-v0"])):
        write_run(tmp_path / "runs", name, task, 1, returns[name][i])
    report.main([])
    first, second, *_ = read_csv("mujoco_ranking")
    assert (first["Method"], first["Mean"], second["Mean"]) == ("a", "0.666667", "0.333333")
    assert "| 0.000200 |" in page() and "| 2.00e-05 |" in page()


def test_unfinished_runs_are_listed_on_request_and_never_ranked(tmp_path, no_figures):
    for name, seed, score in ("a", 1, 10), ("a", 2, 1000), ("b", 1, 1000):
        log = write_run(tmp_path / "runs", name, "Ant-v4", seed, score) / "metrics.jsonl"
        if score == 1000:
            log.write_text("".join(log.read_text().splitlines(True)[:7]))
    report.main(["--unfinished"])
    assert [(row["Method"], row["Mean"]) for row in read_csv("mujoco_ranking")] == [("a", "10")]
    assert "| b | Ant-v4 | 1 | 500 of 1k | 400 | 500 |" in page()
    assert [row["finished"] for row in read_csv("runs")] == ["True", "False", "False"]


def test_a_sweep_that_has_only_just_begun_gets_a_report_with_no_figure(tmp_path):
    (write_run(tmp_path / "runs", "a", "maze", 1, 1) / "metrics.jsonl").write_text("")
    with pytest.raises(SystemExit, match="--unfinished"):
        report.main([])
    report.main(["--unfinished"])
    assert "| a | maze | 1 | 0 of 1k |" in page() and not list(tmp_path.glob("report/*.png"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--methods eapoo", "no run has eapoo. The nearest are: eapo_"),
        ("--metrics aprox_kl", "The nearest are: losses/approx_kl"),
        ("--tasks Ant", "no run has Ant"),
        ("--baseline *tau=0.1", "needs one method"),
        ("--baseline sac", "no run has sac"),
        ("--methods eapo* --labels A", "needs one method"),
        ("--labels A B", "one different label for each"),
        ("--width wide", "not column, page"),
    ],
)
def test_a_bad_choice_is_refused_before_anything_is_written(flags, cause, tmp_path):
    write_grid(tmp_path, seeds=1)
    with pytest.raises(SystemExit, match=cause):
        report.main(flags.split())
    assert not (tmp_path / "report").exists()
