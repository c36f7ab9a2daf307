"""The manual's examples and names match the code."""

import itertools
import re
import shlex
from pathlib import Path

import pytest
import torch

import report
import sweep
from support import (
    DISCRETE,
    EAPO,
    ROOT,
    SCRIPTS,
    build,
    checkpoint,
    config,
    edited_copy,
    flat,
    rows,
)

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def worked_example(heading):
    """A copy of the script with the diffs under that heading of docs/modifying.md."""
    section = (ROOT / "docs/modifying.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]
    edits = []
    for diff in re.findall(r"```diff\n(.*?)```", section, re.S):
        lines = diff.splitlines(keepends=True)
        edits.append(["".join(x[1:] for x in lines if x[0] != other) for other in "+-"])
    return edited_copy(EAPO, "example", *edits), len(edits)


def test_the_example_of_a_new_flag_works(tmp_path):
    copy, _ = worked_example("Add a flag")
    never, real = torch.zeros(3, 1, dtype=torch.bool), torch.tensor([[True], [True], [False]])
    rollout = copy.script.Batch(rewards=never * 0.0, terminated=never, truncated=never, real=real)
    rollout.log_probs = torch.tensor([[-2.0], [-4.0], [-99.0]])
    rollout.values = rollout.next_values = torch.zeros(3, 1, 2)
    for centre, expected in (True, [-1, 1]), (False, [2, 4]):
        args = copy.script.Args(tau=1, entropy_gamma=0, centre_entropy=centre)
        assert copy.script.soft_advantages(rollout, args)["advantages"][:2, 0].tolist() == expected
    saved = config(copy.train(tmp_path / "run"))
    assert "centre_entropy" in saved["settings"] and saved["args"]["exp_name"] == "example"


def test_the_example_of_a_stored_quantity_takes_two_edits(tmp_path):
    copy, edits = worked_example("Store one more quantity")
    agent, loss_fn, rollout = build(copy, args := copy.args())
    before, terms = loss_fn(agent, flat(rollout), args)
    assert edits == 2 and terms["drift"].item() == pytest.approx(0, abs=1e-10)
    rollout.means += 0.5  # in each of Hopper's three dimensions
    after, terms = loss_fn(agent, flat(rollout), args)
    assert [terms["drift"].item(), (after - before).item()] == pytest.approx(
        [0.75, 0.075], rel=1e-4
    )
    assert rows(copy.train(tmp_path / "run"))[-1]["losses/drift"] > 0


def test_the_example_of_a_wrapper_works(tmp_path):
    copy, _ = worked_example("Wrap the environment")
    folder = copy.train(tmp_path / "run", "--env-id", "Pendulum-v1")
    assert checkpoint(folder)["agent"]["obs_norm.mean"].shape == (4 * 3,)


def test_a_copy_with_tuple_and_path_flags_resumes_and_evaluates():
    added = '    sizes: tuple[int, ...] = (1, 2)\n    data: Path = Path("a")\n'
    copy = edited_copy(EAPO, "flagged", ("    # PPO\n", added))
    copy.train("run", "--sizes", 3, 4, "--data", "b", "--total-timesteps", 16)
    copy.train("run", "--total-timesteps", 32)
    args = copy.args("--run-dir", "run")
    assert (args.sizes, args.data, copy.evaluate("run")["global_step"]) == ((3, 4), Path("b"), 32)
    assert "--sizes was [3, 4], now [5]" in copy.refusal("run", "--sizes", 5)


def test_each_equation_names_a_real_function():
    text = (ROOT / "docs/algorithm.md").read_text()
    names = re.findall(r"\$.*\| `(\w+)` \|$", text, re.M)
    assert len(names) >= 12
    assert [name for name in names if not any(hasattr(script, name) for script in SCRIPTS)] == []


def test_the_tuned_presets_are_as_listed():
    text = (ROOT / "docs/algorithm.md").read_text()
    listed = re.findall(r"\| (?:Continuous|Procgen) \| `(.*?)`", text)
    for script, flags in zip(SCRIPTS[:2], listed, strict=True):
        spelt_out = vars(script.parse_args(flags.split())) | {"preset": "tuned"}
        assert spelt_out == vars(script.parse_args(["--preset", "tuned"]))


def sweep_commands():
    for page in PAGES:
        text = page.read_text().replace("\\\n", "")
        yield from re.findall(r"^python tools/sweep.py (.*)", text, re.M)


@pytest.mark.parametrize("command", list(sweep_commands()))
def test_the_documented_sweeps_are_accepted(command, tmp_path, capsys):
    (tmp_path / "centred.py").touch()

    sweep.main(["--dry-run", *shlex.split(command, comments=True)])
    assert "--run-dir" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def python_example(page, heading):
    section = (ROOT / page).read_text().split(f"## {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.S)[1]


def test_the_optuna_study_finds_its_best_run_and_outlives_a_failed_one(tmp_path, monkeypatch):
    real, tiny = EAPO.script.main, EAPO.argv("--num-evals", 1, "--eval-max-steps", 20)
    calls = itertools.count()

    def small_main(argv):
        return real([*argv, *tiny, *(["--learning-rate=1e30"] if next(calls) == 0 else [])])

    monkeypatch.setattr(EAPO.script, "main", small_main)
    example = {}
    exec(python_example("docs/sweeps.md", "With Optuna").replace("=30", "=4"), example)
    study, done = example["study"], [f for f in tmp_path.glob("runs/*") if config(f)["finished"]]
    assert [trial.state.name for trial in study.trials] == ["FAIL", *["COMPLETE"] * 3]
    score, folder = max((rows(f)[-1]["eval/episodic_return"], f) for f in done)
    assert (score, config(folder)["args"]["tau"]) == (study.best_value, study.best_params["tau"])


def test_the_readmes_excerpt_is_from_the_script():
    source = [line.strip() for line in (ROOT / "eapo_continuous.py").read_text().splitlines()]
    excerpt = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.S)[1]
    quoted = [line.strip() for line in excerpt.splitlines() if line and line[0] != "#"]
    remaining = iter(source)
    assert len(quoted) >= 8 and all(line in remaining for line in quoted)  # and in this order


def test_the_example_of_a_trained_policy_steps_its_task(tmp_path):
    EAPO.train(tmp_path / "runs" / "my_run")
    example = {}
    exec(python_example("docs/trained.md", "In your own code"), example)
    assert example["action"].shape == (3,) and example["reward"] == pytest.approx(1, abs=0.2)


def test_the_documented_figure_is_drawn_from_the_published_runs(tmp_path):
    text = (ROOT / "docs/reports.md").read_text().replace("\\\n", "")
    flags = re.search(r"^python tools/report.py results/versus_ppo (.*)", text, re.M)[1]
    report.main([str(ROOT / "results" / "versus_ppo"), *shlex.split(flags)])
    assert (tmp_path / "report" / "figure1.pdf").read_bytes().startswith(b"%PDF")
    assert "split" not in (tmp_path / "report" / "report.md").read_text()


@pytest.mark.parametrize(
    ("row", "task"), [("Any other task", "Acrobot-v1"), ("MiniGrid", "MiniGrid-Empty-8x8-v0")]
)
def test_the_discrete_defaults_are_as_listed(row, task):
    flags = re.search(rf"\| {row} \| `(.*?)`", (ROOT / "docs/algorithm.md").read_text())[1]
    parse = DISCRETE.script.parse_args
    assert parse(["--env-id", task, *flags.split()]) == parse(["--env-id", task])
