"""The scripts repeat each other exactly, and stand alone."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

import sync
from eapo_tools import scripts
from support import ROOT, SCRIPTS

LIBRARIES = {"torch", "gymnasium", "envpool", "tyro", "wandb", "numpy", "tqdm", "PIL"}


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.setattr(scripts, "FOLDER", tmp_path)
    return {name: Path(shutil.copy(ROOT / f"{name}.py", tmp_path)) for name in scripts.NAMES}


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_sync_copies_an_edit_to_the_tail_and_leaves_the_methods(clone):
    assert [script.__name__ for script in SCRIPTS] == scripts.NAMES
    sync.main(["--check"])
    before = {path: path.read_text() for path in clone.values()}
    edit(clone["eapo_continuous"], "def cli()", "def edited()")
    with pytest.raises(SystemExit, match=r"sac_baseline\.py: its tail differs"):
        sync.main(["--check"])
    assert "def cli()" in clone["sac_baseline"].read_text()
    sync.main([])
    for path, text in before.items():
        assert path.read_text() == text.replace("def cli()", "def edited()")


@pytest.mark.parametrize(
    ("script", "old", "message"),
    [
        ("ppo_baseline", "+ gamma * alive", "ppo_baseline.py: gae differs"),
        ("ppo_baseline", '"kl_limit": 0.05', "ppo_baseline.py: TUNED_CONTINUOUS differs"),
        ("eapo_continuous", "errors[:, 0]", "eapo_procgen.py: eapo_loss differs"),
        ("ppo_baseline", "kl - args.kl_limit", "ppo_baseline.py: .* pull back .* differs"),
    ],
)
def test_sync_names_a_definition_that_two_methods_write_differently(clone, script, old, message):
    edit(clone[script], old, f"{old} * 2")
    with pytest.raises(SystemExit, match=message):
        sync.main([])


def test_the_method_comes_first_and_ends_by_line_450():
    for script in SCRIPTS:
        method = ast.parse(scripts.split(Path(script.__file__).read_text())[0])
        assert method.body[-1].name == "main"
        assert script is not SCRIPTS[0] or method.body[-1].end_lineno <= 450


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_its_libraries(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == LIBRARIES
