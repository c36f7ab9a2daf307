"""The manual's examples and names match the code."""

import importlib
import re
import shlex

import numpy as np
import pytest

import sweep
from support import EAPO, ROOT, SCRIPTS, config

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_copy_and_modify_example_works(tmp_path, monkeypatch):
    source = (ROOT / "eapo_continuous.py").read_text()
    for diff in re.findall(r"```diff\n(.*?)```", (ROOT / "docs/modifying.md").read_text(), re.S):
        lines = diff.splitlines(keepends=True)
        before = "".join(line[1:] for line in lines if line[0] != "+")
        assert source.count(before) == 1
        source = source.replace(before, "".join(line[1:] for line in lines))
    (tmp_path / "centred.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    centred = importlib.import_module("centred")

    never = np.zeros((3, 1), bool)
    rollout = centred.Rollout(never * 0.0, never, never, np.full((3, 1), -2.0), np.zeros((4, 1, 2)))
    assert not centred.soft_advantages(rollout, centred.Args())[0].any()
    assert centred.soft_advantages(rollout, centred.Args(centre_entropy=False))[0].all()
    saved = config(EAPO._replace(script=centred).train(tmp_path / "run"))
    assert "centre_entropy" in saved["settings"] and saved["args"]["exp_name"] == "centred"


def test_a_copy_with_tuple_and_path_flags_resumes_and_evaluates(tmp_path, monkeypatch, capsys):
    added = '    sizes: tuple[int, ...] = (1, 2)\n    data: Path = Path("a")\n    # PPO\n'
    source = (ROOT / "eapo_continuous.py").read_text().replace("    # PPO\n", added)
    (tmp_path / "flagged.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    copy = EAPO._replace(script=importlib.import_module("flagged"))
    for steps in 16, 32:
        copy.train("run", "--sizes", 3, 4, "--total-timesteps", steps)
    copy.script.main(["--run-dir", "run", "--evaluate"])
    assert '"global_step": 32' in capsys.readouterr().out
    assert "--sizes was [3, 4], now [1, 2]" in copy.refusal("run")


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
