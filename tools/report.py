"""Rank the settings in run folders, and draw their curves and the paper's figures.

python tools/report.py runs --out report
python tools/report.py runs --methods eapo sac --labels EAPO SAC --formats pdf --width column
"""

import dataclasses
import difflib
import re
import sys
from pathlib import Path
from typing import Literal

import tyro

from eapo_tools import figures, methods, paper, ranking, run_folders, tables, tuning
from eapo_tools.families import FAMILIES
from eapo_tools.methods import Methods
from eapo_tools.page import WIDTHS, Page
from eapo_tools.run_folders import ENTROPY, TEST, TRAIN, TRAINING

PREFACE = """# Report

Scores are from each run's final evaluation. IQM is the interquartile mean, and P(better) is the
chance that a run beats one of the baseline on the same task. In brackets are 95% intervals, which
need five seeds. Curves are means over seeds, with bands of one standard error.
"""
SCALES = (
    "Scores are normalised: MuJoCo by Tianshou's PPO at 3M steps, Procgen by its paper's ranges, "
    "and any other task from its worst run here (0) to its best (1)."
)


@dataclasses.dataclass
class Args:
    folders: tyro.conf.Positional[tuple[Path, ...]] = (Path("runs"),)
    """where to look for runs, at any depth"""
    out: Path = Path("report")
    """where report.md, its figures and its CSV files go"""
    methods: tuple[str, ...] = ()
    """only these, in this order: names, labels, or patterns such as 'eapo_tau=*'"""
    labels: tuple[str, ...] = ()
    """what to call each of --methods"""
    tasks: tuple[str, ...] = ()
    """only these tasks"""
    baseline: str | None = None
    """the method that the others are compared with; by default the best"""
    unfinished: bool = False
    """also draw and list unfinished runs, which are never ranked"""
    metrics: tuple[str, ...] = ()
    """logged metrics to draw side by side, such as approx_kl losses/entropy"""
    formats: tuple[Literal["png", "pdf", "svg"], ...] = ()
    """to write beside each PNG"""
    width: str = "page"
    """of each figure: column (3.25 inches), page (6.75), or a number of inches"""
    highlight: int = 7
    """the most methods to colour and name in a legend, best first; the others are grey"""
    games: tuple[str, ...] = ()
    """the games of Figure 3; by default four, starting with those that the paper names"""
    ignore_source: bool = False
    """pool runs with equal settings even if the script's text changed between them"""

    @property
    def inches(self) -> float:
        number = re.fullmatch(r"(\d+\.?\d*) ?(in)?", self.width)
        inches = float(number[1]) if number else WIDTHS.get(self.width.lower(), 0)
        if not 2 <= inches <= 30:
            raise ValueError(f"--width {self.width} is not column, page or 2 to 30 inches")
        return inches


def not_found(flag: str, typed: str, known: set[str]) -> ValueError:
    near = difflib.get_close_matches(typed, sorted(known), n=8, cutoff=0)
    return ValueError(f"{flag}: no run has {typed}. The nearest are: {'; '.join(near)}")


def read(args: Args) -> tuple[dict[str, Methods], list[str], list[str]]:
    """The methods of each family, the metrics that --metrics means, and notes on the rest."""
    if absent := [str(folder) for folder in args.folders if not folder.is_dir()]:
        raise ValueError(f"no such folder: {', '.join(absent)}")
    typed = " ".join(args.metrics).replace(",", " ").split()
    runs, notes = run_folders.read_runs(
        list(args.folders),
        ignore_source=args.ignore_source,
        unfinished=args.unfinished,
        metrics=typed,
    )
    if not runs:
        hint = "" if args.unfinished else "; --unfinished shows those in progress"
        raise ValueError("\n".join([f"found no finished run{hint}", *notes]))
    tasks, logged = {run.task.lower() for run in runs}, set[str]().union(*(r.logged for r in runs))
    for flag, names in ("--tasks", args.tasks), ("--games", args.games):
        for task in names:
            if paper.task_name(task).lower() not in tasks:
                raise not_found(flag, task, {run.task for run in runs})
    for name in typed:
        if not run_folders.matching([name], logged):
            raise not_found("--metrics", name, logged)
    wanted = {paper.task_name(task).lower() for task in args.tasks} or tasks
    families = methods.by_family([run for run in runs if run.task.lower() in wanted], notes)
    return families, list(dict.fromkeys(run_folders.matching(typed, logged))), notes


def choose(families: dict[str, Methods], args: Args) -> tuple[dict[str, Methods], dict[str, str]]:
    """Each family's chosen methods under their labels, and the label of its baseline."""
    if args.labels and not len(set(args.labels)) == len(args.labels) == len(args.methods):
        raise ValueError("--labels needs one different label for each of --methods")
    chosen, baselines, seen = {}, {}, set()
    for family, every in families.items():
        hits = {typed: methods.named(typed, every) for typed in args.methods}
        seen |= {typed for typed in hits if hits[typed]}
        kept = {name: every[name] for names in hits.values() for name in names} if hits else every
        labels = methods.short_labels(kept)
        for typed, label in zip(args.methods, args.labels, strict=False):
            labels |= {only("--labels", typed, hits[typed]): label} if hits[typed] else {}
        if kept:
            chosen[family] = {labels[name]: tasks for name, tasks in kept.items()}
        if typed_baseline := args.baseline:
            names = [name for name in kept if labels[name] == typed_baseline]
            if names := names or methods.named(typed_baseline, kept):
                baselines[family] = labels[only("--baseline", typed_baseline, names)]
    for typed in args.methods:
        if typed not in seen:
            raise not_found("--methods", typed, {name for x in families.values() for name in x})
    if args.baseline and not baselines:
        raise not_found("--baseline", args.baseline, {name for x in chosen.values() for name in x})
    return chosen, baselines


def only(flag: str, typed: str, names: list[str]) -> str:
    if len(names) > 1:
        raise ValueError(f"{flag} needs one method, but {typed} is {'; '.join(names)}")
    return names[0]


def ranking_section(page: Page, rankings: list[ranking.Ranking], family: str) -> list[str]:
    parts, drawn = [], 0
    for each in rankings:
        parts.append(f"### {tables.escape(tables.title(each))}\n")
        parts.append(f"{SCALES}\n" if len(each.tasks) > 1 else "")
        parts.append(tables.markdown(tables.ranking_page(each)))
        if each.whole and len(each.entries) > 1:
            number = f"_{drawn}" if (drawn := drawn + 1) > 1 else ""
            for name, draw, caption in [
                ("iqm", tuning.intervals, "The IQM, with its interval or else the runs."),
                ("sensitivity", tuning.sensitivity, "Each setting, and the best at each value."),
                ("heat_map", tuning.heat_maps, "The best setting with each pair of values."),
            ]:
                parts.append(page.save(draw(page, each), f"{family}_{name}{number}", caption))
    return parts


def curve_section(page: Page, shown: Methods, family: str, metrics: list[str]) -> list[str]:
    def draw(name: str, caption: str, panels: list, wall_clock: bool = False, most: int = 4) -> str:
        return page.save(figures.curves(page, shown, panels, wall_clock, most), name, caption)

    name = FAMILIES[family].figure
    returns = figures.figure_2(shown) if family == "procgen" else figures.per_task(shown, TEST)
    chosen = figures.side_by_side(shown, metrics)
    return [
        "### Curves\n",
        draw(name, "The return of the stochastic policy.", returns),
        draw(f"{name}_wall_clock", "The same against time, evaluation included.", returns, True),
        draw(f"{name}_training", "The training episodes.", figures.per_task(shown, TRAINING)),
        draw(f"{family}_entropy", "The entropy of an episode.", figures.per_task(shown, ENTROPY)),
        draw(
            f"{family}_metrics", "Chosen metrics.", chosen, most=len(metrics) if metrics[1:] else 4
        ),
    ]


def procgen_section(page: Page, shown: Methods, games: list[str]) -> list[str]:
    panels = figures.figure_3(shown, games)
    figure = figures.curves(page, shown, panels, most=len(panels) // 2 if panels[2:] else 2)
    parts = [page.save(figure, "figure3", "Figure 3. Entropy and the generalisation gap.")]
    if done := methods.finished(shown):
        tables.write_csv(table := tables.table_1(done), page.out / "table1.csv")
        page.save(figures.table_picture(table), "table1", "")
        parts.append("Table 1. The final test return: mean ± standard deviation.\n")
        parts.append(tables.markdown(table))
    return parts


def highlighted(shown: Methods, rankings: list, baseline: str | None, most: int) -> list[str]:
    """While all fit, the order is fixed, so that a method keeps its colour as a sweep goes on."""
    ranked = [entry.label for each in rankings for entry in each.entries]
    best = [*dict.fromkeys([*([baseline] if baseline else []), *ranked, *shown])]
    return list(shown) if len(shown) <= most else best[:most]


def write_report(args: Args) -> None:
    width = args.inches
    if args.highlight < 1:
        raise ValueError("--highlight must be 1 or more")
    families, metrics, notes = read(args)
    families, baselines = choose(families, args)
    notes += [note for shown in families.values() for note in methods.gaps(shown)]
    sys.stderr.writelines(f"{note}\n" for note in notes)
    (out := args.out).mkdir(parents=True, exist_ok=True)
    tables.write_csv(tables.one_row_per_run(families, metrics), out / "runs.csv")
    parts = [PREFACE]
    for family, shown in families.items():
        done, baseline = methods.finished(shown), baselines.get(family)
        rankings = ranking.rankings(done, baseline, set(args.labels))
        coloured = highlighted(shown, rankings, baseline, args.highlight)
        page = Page(out, width, sorted({"png", *args.formats}), coloured, not args.labels)
        drawn = [TEST, TRAIN, ENTROPY, TRAINING, *metrics]
        tables.write_csv(tables.curves(done, drawn), out / f"{family}_curves.csv")
        tables.write_csv(tables.final_returns(done), out / f"{family}_returns.csv")
        tables.write_csv(tables.rankings(rankings), out / f"{family}_ranking.csv")
        parts += [f"## {FAMILIES[family].title}\n", *ranking_section(page, rankings, family)]
        if (running := tables.unfinished(shown))[1:]:
            parts += ["### Unfinished, or with no final evaluation\n", tables.markdown(running)]
        parts += curve_section(page, shown, family, metrics)
        if family == "procgen":
            parts += procgen_section(page, shown, [paper.task_name(game) for game in args.games])
    if notes:
        parts += ["## Left out or missing\n", "".join(f"- {tables.escape(n)}\n" for n in notes)]
    (out / "report.md").write_text("\n".join(filter(None, parts)), encoding="utf-8")
    print(out / "report.md")


def main(argv: list[str] | None = None) -> None:
    try:
        write_report(tyro.cli(Args, args=argv, description=__doc__))
    except (ValueError, OSError) as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
