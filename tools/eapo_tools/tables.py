"""The report's tables, as rows of cells, and their Markdown and CSV forms."""

import csv
import math
import re
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any

import numpy as np

from . import paper, scores
from .methods import Methods, any_run, show
from .ranking import Ranking
from .run_folders import ENTROPY, TEST, TRAINING, Run

Table = list[list[Any]]  # the first row is the header


def plural(count: int | str, noun: str) -> str:
    return f"{count} {noun}{'' if str(count) == '1' else 's'}"


def seed_count(tasks: Iterable[Sized]) -> str:
    counts = sorted({len(seeds) for seeds in tasks})
    return str(counts[0]) if len(counts) == 1 else f"{counts[0]}-{counts[-1]}"


def short_count(steps: float) -> str:
    if steps >= 999_500:
        return f"{steps / 1e6:.3g}M"
    return f"{steps / 1e3:.3g}k" if steps >= 1000 else f"{steps:g}"


def length(runs: Iterable[Run]) -> str:
    return ", ".join(map(short_count, sorted({run.settings["total_timesteps"] for run in runs})))


def final_returns(methods: Methods) -> Table:
    table: Table = [["Task", "Method", "Steps", "Seeds", "Return", "Standard error", "Entropy"]]
    for name, tasks in methods.items():
        for task, runs in tasks.items():
            test, entropy = scores.mean_curve(runs, TEST), scores.mean_curve(runs, ENTROPY)
            assert test
            results = [test.mean[-1], test.error[-1], entropy.mean[-1] if entropy else math.nan]
            table.append([task, name, length(runs), len(runs), *results])
    return table[:1] + sorted(table[1:], key=lambda row: row[0])


def title(ranking: Ranking) -> str:
    tasks, runs = ranking.tasks, [runs[0] for runs in ranking.entries[0].tasks.values()]
    names = ", ".join(tasks) if len(tasks) <= 4 else plural(len(tasks), "task")
    return f"{names} at {length(runs)} steps"


def from_dicts(rows: list[dict[str, Any]]) -> Table:
    """Leaves out the columns that are blank throughout."""
    names = dict.fromkeys(name for row in rows for name in row)
    kept = [name for name in names if any(as_text(row.get(name, "")) for row in rows)]
    return [kept, *([row.get(name, "") for name in kept] for row in rows)]


def ranking_page(ranking: Ranking) -> Table:
    def span(estimate: scores.Estimate) -> str:
        low, high = as_text(estimate.low), as_text(estimate.high)
        return as_text(estimate.value) + (f" ({low} to {high})" if low else "")

    rows = []
    for rank, entry in enumerate(ranking.entries, 1):
        row = {"Rank": rank, "Method": entry.stem if ranking.shows_names else ""}
        row |= {flag: show(entry.settings.get(flag, "")) for flag in ranking.flags}
        row |= {"Seeds": seed_count(entry.scores.values()), "IQM": span(entry.iqm)}
        row |= {"Mean": entry.mean}
        first, *others = entry.scores.values()
        few = not others and len(first) < scores.FEWEST_SEEDS
        row["Runs"] = "; ".join(map(as_text, first)) if few else ""
        if len(ranking.entries) > 1:
            row["P(better)"] = span(entry.better) if entry.better else "baseline"
        rows.append(row)
    return from_dicts(rows)


def rankings(every: list[Ranking]) -> Table:
    table: Table = [["Ranking", "Rank", "Method", "Seeds", "Mean", "IQM", "IQM from", "IQM to"]]
    table[0] += ["Baseline", "P(better)", "P from", "P to"]
    for ranking in every:
        for rank, entry in enumerate(ranking.entries, 1):
            row = [title(ranking), rank, entry.label, seed_count(entry.scores.values())]
            better = entry.better or [math.nan] * 3
            table.append([*row, entry.mean, *entry.iqm, ranking.baseline, *better])
    return table


def latest(run: Run, metric: str) -> float:
    return run.curves[metric][-1, 2] if metric in run.curves else math.nan


def labelled_runs(methods: Methods) -> list[tuple[str, Run]]:
    return [(name, r) for name, tasks in methods.items() for runs in tasks.values() for r in runs]


def one_row_per_run(families: dict[str, Methods], metrics: list[str]) -> Table:
    """Every setting, and the last value of each score and of `metrics`."""
    pairs = [pair for methods in families.values() for pair in labelled_runs(methods)]
    scored = {key for _, run in pairs for key in run.curves if key.startswith("eval")}
    last = [*sorted(scored), TRAINING, *metrics, "time/elapsed"]
    rows = []
    for label, run in pairs:
        row = {"method": label, "exp_name": run.name, "task": run.task, "seed": run.seed}
        row |= {"finished": run.finished, "global_step": run.step}
        row |= {key: latest(run, key) for key in last}
        settings = {name: show(x, exact=True) for name, x in sorted(run.settings.items())}
        rows.append(row | {"folder": str(run.folder)} | settings)
    return from_dicts(rows)


def unfinished(methods: Methods) -> Table:
    table: Table = [["Method", "Task", "Seed", "Steps", "Last evaluation", "Training return"]]
    for label, run in labelled_runs(methods):
        if not run.finished:
            steps = f"{short_count(run.step)} of {length([run])}"
            table.append(
                [label, run.task, run.seed, steps, latest(run, TEST), latest(run, TRAINING)]
            )
    return table


def curves(methods: Methods, metrics: list[str]) -> Table:
    table: Table = [
        ["Method", "Task", "Seeds", "Metric", "Step", "Seconds", "Mean", "Standard error"]
    ]
    for name, tasks in methods.items():
        for task, runs in tasks.items():
            for metric in dict.fromkeys(metrics):
                for step, *values in zip(*scores.mean_curve(runs, metric) or (), strict=True):
                    table.append([name, task, len(runs), metric, int(step), *values])
    return table


def table_1(methods: Methods) -> Table:
    """Each of the paper's columns follows ours for the same method and coefficient."""
    columns = []  # position, title, the mean return on each game, the cell for each game
    for i, (algorithm, coefficient) in enumerate(paper.TABLE_1_COLUMNS):
        title = f"Paper: {algorithm} {coefficient} (25M steps, 10 seeds)"
        published = {game: row[i] for game, row in paper.TABLE_1.items()}
        cells = {game: f"{mean:.2f} ± {std:.2f}" for game, (mean, std) in published.items()}
        columns.append((i + 0.5, title, {g: np.array(x[:1]) for g, x in published.items()}, cells))
    for name, tasks in methods.items():
        final = {g: x for g, x in scores.final_scores(tasks).items() if g in paper.GAMES}
        settings = any_run(tasks).settings
        key = (
            ("PPO", settings["ent_coef"])
            if "ent_coef" in settings
            else ("EAPO", settings.get("tau"))
        )
        position = [*paper.TABLE_1_COLUMNS, key].index(key)
        cells = {
            game: f"{x.mean():.2f}"
            + (f" ± {x.std(ddof=1):.2f}" if len(x) > 1 else "")
            + f" (n={len(x)})"
            for game, x in final.items()
        }
        if final:
            columns.append((position, f"{name} ({length([any_run(tasks)])} steps)", final, cells))
    columns.sort(key=lambda column: column[0])

    table: Table = [["Game", *(title for _, title, _, _ in columns)]]
    table += [[game, *(cells.get(game, "") for *_, cells in columns)] for game in paper.GAMES]
    for games in sorted({tuple(final) for _, _, final, _ in columns}, key=lambda g: (len(g), g)):
        absent = [game for game in paper.GAMES if game not in games]
        which = f": all but {', '.join(absent)}" if len(absent) < 8 else f": {', '.join(games)}"
        row = [f"Normalised, {plural(len(games), 'game')}{which if absent else ''}"]
        for _, _, final, _ in columns:
            covered = final.keys() >= set(games)
            row.append(
                f"{scores.mean_normalised({g: final[g] for g in games}):.2f}" if covered else ""
            )
        table.append(row)
    return table


def as_text(cell: Any) -> str:
    """A float gets three significant digits or more."""
    if not isinstance(cell, float):
        return str(cell)
    if math.isnan(cell):
        return ""
    return f"{cell:,.0f}" if abs(cell) >= 99.95 or cell == 0 else f"{cell:#.3g}"


def escape(text: str) -> str:
    """Names and paths stay text in Markdown. An underscore inside a word already does."""
    markup = r"[\\`*\[\]<>|&$~#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(text.split()))


def markdown(table: Table) -> str:
    header, *rows = ([escape(as_text(cell)) for cell in row] for row in table)
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])


def csv_cell(cell: Any) -> Any:
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:.6g}"
    formula = isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?![\d.e ±-]+(\(n=\d+\))?$)", cell)
    return f"'{cell}" if formula else cell  # a spreadsheet would run it


def write_csv(table: Table, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(map(csv_cell, row) for row in table)
