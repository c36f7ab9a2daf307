"""Copy the tail of eapo_continuous.py, all that follows its dividing line, into every script.

    python tools/sync.py            # the shipped scripts
    python tools/sync.py mine.py    # bring the tail of your own copy up to date

Above the line it changes nothing, but it names any definition that two shipped scripts write
differently.
"""

import ast
import dataclasses
import re
from collections.abc import Iterator
from pathlib import Path

import tyro

from eapo_tools import scripts

EACH_SCRIPTS_OWN = {"Args", "CRITIC_OUTPUTS", "main"}
EXTRA = re.compile(r"^( +).*(# not in the paper.*)\n(\1 .*\n)*", re.M)  # that line, and its block


@dataclasses.dataclass
class Args:
    files: tyro.conf.Positional[tuple[Path, ...]] = ()
    """by default the shipped scripts"""
    check: bool = False
    """write nothing, and fail if a tail differs"""


def definitions(method: str) -> Iterator[tuple[str, str]]:
    """Each one's name and text. An extra, which only some scripts have, is named by its comment."""
    for node in ast.parse(method).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Assign):
            name = ast.unparse(node.targets[0]) if isinstance(node, ast.Assign) else node.name
            start = min(part.lineno for part in [node, *getattr(node, "decorator_list", [])])
            text = "".join(method.splitlines(keepends=True)[start - 1 : node.end_lineno])
            yield name, EXTRA.sub("", text)
            yield from ((f'"{extra[2]}"', extra[0]) for extra in EXTRA.finditer(text))


def differing_definitions(paths: list[Path]) -> Iterator[str]:
    first: dict[str, tuple[Path, str]] = {}
    for path in paths:
        for name, text in definitions(scripts.split(path.read_text())[0]):
            origin, original = first.setdefault(name, (path, text))
            if text != original and name not in EACH_SCRIPTS_OWN:
                yield f"{path.name}: {name} differs from {origin.name}'s"


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    shipped = [scripts.FOLDER / f"{name}.py" for name in scripts.NAMES]
    wanted = scripts.split(shipped[0].read_text())[1]
    problems = [] if args.files else list(differing_definitions(shipped))
    for path in args.files or shipped:
        method, tail = scripts.split(path.read_text()) if path.is_file() else ("", "")
        if not tail:
            problems.append(f"{path}: not a script with a dividing line")
        elif tail != wanted and args.check:
            problems.append(f"{path.name}: its tail differs; run tools/sync.py")
        elif tail != wanted:
            path.write_text(method + wanted)
            print(f"{path}: updated")
    if problems:
        raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
