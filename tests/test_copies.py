"""The scripts repeat each other exactly, and stand alone."""

import ast
import itertools
import sys
from pathlib import Path

import pytest

import eapo_continuous
import eapo_procgen
from support import SCRIPTS

THE_EXPERIMENT_ITSELF = {"Args", "Agent", "main"}  # Agent is only an alias, for annotations
LIBRARIES = {"torch", "gymnasium", "envpool", "tyro", "wandb", "numpy", "tqdm", "PIL"}


def definitions(script):
    text, found = Path(script.__file__).read_text(), {}
    for node in ast.parse(text).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = node.targets[0].id if isinstance(node, ast.Assign) else node.name
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            found[name] = text.splitlines()[start - 1 : node.end_lineno]
    return found


@pytest.mark.parametrize(
    "pair",
    list(itertools.combinations(SCRIPTS, 2)),
    ids=lambda pair: "-".join(s.__name__ for s in pair),
)
def test_definitions_that_share_a_name_share_their_text(pair):
    first, second = map(definitions, pair)
    shared = first.keys() & second.keys() - THE_EXPERIMENT_ITSELF
    assert {"Run", "Evaluator", "graphed"} <= shared
    for name in sorted(shared):
        assert first[name] == second[name], name


def test_both_eapo_scripts_have_the_same_method():
    shared = definitions(eapo_continuous).keys() & definitions(eapo_procgen).keys()
    assert {"PopArt", "gae", "soft_advantages", "eapo_loss", "update"} <= shared


@pytest.mark.parametrize("script", SCRIPTS)
def test_a_script_imports_only_its_libraries_and_has_every_run_flag(script):
    nodes = list(ast.walk(ast.parse(Path(script.__file__).read_text())))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {module.split(".")[0] for module in modules} - sys.stdlib_module_names == LIBRARIES
    assert script.RUN_FLAGS - {"bf16"} <= vars(script.Args()).keys()
