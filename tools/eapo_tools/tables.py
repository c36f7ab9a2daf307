"""The report's tables, as rows of cells, and their Markdown and CSV forms."""

import csv
import itertools
import math
import re
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any

import numpy as np

from . import paper, scores
from .run_folders import ENTROPY, TEST, TRAIN, TRAINING, Methods, Run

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


def any_run(tasks: dict[str, list[Run]]) -> Run:
    return next(iter(tasks.values()))[0]


def length(tasks: dict[str, list[Run]]) -> str:
    return short_count(any_run(tasks).settings["total_timesteps"])


def final_returns(methods: Methods) -> Table:
    table: Table = [["Task", "Method", "Steps", "Seeds", "Return", "Standard error", "Entropy"]]
    for name, tasks in methods.items():
        for task, runs in tasks.items():
            test, entropy = scores.mean_curve(runs, TEST), scores.mean_curve(runs, ENTROPY)
            assert test
            results = [test.mean[-1], test.error[-1], entropy.mean[-1] if entropy else math.nan]
            table.append([task, name, length(tasks), len(runs), *results])
    return table[:1] + sorted(table[1:], key=lambda row: row[0])


def aggregates(methods: Methods) -> Table:
    table: Table = [["Method", "Steps", "Tasks", "Seeds", "Mean", "IQM", "95% from", "95% to"]]
    for name, tasks in methods.items():
        final = scores.final_scores(tasks)
        if normalised := scores.normalise(final):
            counts = [length(tasks), len(normalised), seed_count(normalised.values())]
            iqm = scores.interquartile_mean(normalised)
            table.append([name, *counts, scores.mean_normalised(final), *iqm])
    return table


def comparisons(methods: Methods) -> Table:
    table: Table = [["Method", "Against", "Tasks", "Seeds", "P(better)", "95% from", "95% to"]]
    final = {f"{name} at {length(t)}": scores.final_scores(t) for name, t in methods.items()}
    for (name, first), (other, second) in itertools.combinations(final.items(), 2):
        if shared := first.keys() & second.keys():
            seeds = seed_count(side[task] for side in (first, second) for task in shared)
            table.append(
                [name, other, len(shared), seeds, *scores.probability_better(first, second)]
            )
    return table


def curves(methods: Methods) -> Table:
    table: Table = [
        ["Method", "Task", "Seeds", "Metric", "Step", "Seconds", "Mean", "Standard error"]
    ]
    for name, tasks in methods.items():
        for (task, runs), metric in itertools.product(
            tasks.items(), (TEST, TRAIN, ENTROPY, TRAINING)
        ):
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
            columns.append((position, f"{name} ({length(tasks)} steps)", final, cells))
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
    if isinstance(cell, float):
        return "" if math.isnan(cell) else f"{cell:,.0f}" if abs(cell) >= 100 else f"{cell:.2f}"
    return str(cell)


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
    formula = isinstance(cell, str) and re.match(r"[=+@\t\r]|-(?![\d. ±]+(\(n=\d+\))?$)", cell)
    return f"'{cell}" if formula else cell  # a spreadsheet would run it


def write_csv(table: Table, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, lineterminator="\n").writerows(map(csv_cell, row) for row in table)
