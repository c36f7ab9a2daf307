"""Draw the paper's figures and tables from run folders.

python tools/report.py runs --out report
"""

import dataclasses
import sys
from pathlib import Path

import tyro

from eapo_tools import figures, paper, run_folders, tables
from eapo_tools.families import FAMILIES
from eapo_tools.run_folders import TEST, TRAINING, Methods


@dataclasses.dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)
    """where to look for runs, at any depth"""
    out: Path = Path("report")
    """where report.md and its PNG and CSV files go"""
    games: tuple[str, ...] = ()
    """the games of Figure 3; by default four, starting with those that the paper names"""
    ignore_source: bool = False
    """pool runs with equal settings even if the script's text changed between them"""


def picture(caption: str, name: str) -> str:
    return f"{caption}\n\n![{name}]({name}.png)\n"


def tabulate(caption: str, table: tables.Table, path: Path) -> str:
    tables.write_csv(table, path.with_suffix(".csv"))
    return f"{caption}\n\n{tables.markdown(table)}" if len(table) > 1 else ""


def statistics(methods: Methods, family: str, scale: str, out: Path) -> list[str]:
    tables.write_csv(tables.curves(methods), out / f"{family}_curves.csv")
    aggregates = tables.aggregates(methods)
    parts = [
        tabulate(
            "The final evaluation: return and trajectory entropy.",
            tables.final_returns(methods),
            out / f"{family}_returns",
        ),
        tabulate(
            f"Scores normalised by {scale}. Each method is averaged over its own tasks.",
            aggregates,
            out / f"{family}_aggregates",
        ),
        tabulate(
            "The probability that one method's run beats another's, on the tasks they share.",
            tables.comparisons(methods),
            out / f"{family}_comparisons",
        ),
    ]
    if len(aggregates) > 1:
        figures.intervals(methods, aggregates, out / f"{family}_iqm.png")
        parts.append(
            picture("The interquartile mean, with a stratified bootstrap.", f"{family}_iqm")
        )
    return parts


def continuous_section(methods: Methods, games: list[str], out: Path) -> list[str]:
    parts = []
    for name, metric, wall_clock, caption in [
        ("figure1", TEST, False, "Figure 1. The return of the stochastic policy."),
        ("figure1_wall_clock", TEST, True, "The same against time, evaluation included."),
        ("figure1_training", TRAINING, False, "The return of the training episodes."),
    ]:
        figures.figure_1(methods, metric, wall_clock, out / f"{name}.png")
        parts.append(picture(caption, name))
    return parts


def procgen_section(methods: Methods, games: list[str], out: Path) -> list[str]:
    table = tables.table_1(methods)
    figures.figure_2(methods, False, out / "figure2.png")
    figures.figure_2(methods, True, out / "figure2_wall_clock.png")
    figures.figure_3(methods, games, out / "figure3.png")
    figures.table_picture(table, out / "table1.png")
    return [
        picture("Figure 2. Test returns, and the mean normalised score.", "figure2"),
        picture("The same against time, evaluation included.", "figure2_wall_clock"),
        picture("Figure 3. Trajectory entropy and the generalisation gap.", "figure3"),
        tabulate(
            "Table 1. The final test return: mean ± standard deviation.", table, out / "table1"
        ),
    ]


def main(argv: list[str] | None = None) -> None:
    args = tyro.cli(Args, args=argv, description=__doc__)
    if absent := [str(folder) for folder in args.folders if not folder.is_dir()]:
        raise SystemExit(f"error: no such folder: {', '.join(absent)}")
    families, notes = run_folders.load(list(args.folders), args.ignore_source)
    sys.stderr.writelines(f"{note}\n" for note in notes)
    if not families:
        raise SystemExit("error: found no finished run")
    games = [paper.task_name(game) for game in args.games]
    if unknown := sorted(set(games) - set(figures.all_tasks(families.get("procgen", {})))):
        raise SystemExit(f"error: --games: no finished run on {', '.join(unknown)}")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
        parts = ["# Report\n", "Lines are means over seeds, and bands are one standard error.\n"]
        for name, methods in families.items():
            parts.append(f"## {FAMILIES[name].title}\n")
            section = procgen_section if name == "procgen" else continuous_section
            parts += section(methods, games, args.out)
            parts += statistics(methods, name, FAMILIES[name].scale, args.out)
        if notes:
            parts += ["## Left out or missing\n", "".join(f"- {tables.escape(n)}\n" for n in notes)]
        (args.out / "report.md").write_text("\n".join(filter(None, parts)), encoding="utf-8")
    except OSError as error:
        raise SystemExit(f"error: cannot write the report: {error}") from error
    print(args.out / "report.md")


if __name__ == "__main__":
    main()
