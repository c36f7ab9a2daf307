"""The report's pictures."""

import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from . import paper, scores, tables
from .run_folders import ENTROPY, TEST, TRAIN, Methods

STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 10,
    "font.size": 9,
    "grid.color": "0.92",
    "legend.frameon": False,
    "lines.linewidth": 1.5,
    "savefig.dpi": 200,
    "text.parse_math": False,
}
# Okabe and Ito's palette, which colour-blind readers can tell apart
COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["", "o", "s", "^", "v", "D", "x"]
NAMED_IN_FIGURE_3 = ["dodgeball", "chaser", "leaper"]
mpl.rcParams.update(STYLE)


def look(methods: Methods, name: str) -> dict[str, Any]:
    lap, place = divmod(list(methods).index(name), len(COLOURS))
    return {"color": COLOURS[place], "marker": MARKERS[lap % len(MARKERS)], "markersize": 3}


def all_tasks(methods: Methods) -> list[str]:
    return sorted({task for tasks in methods.values() for task in tasks})


def draw(axes: Axes, curve: scores.Curve | None, wall_clock: bool, **style: Any) -> None:
    if curve is None:
        return
    x = curve.seconds / 60 if wall_clock else curve.steps
    if len(x) == 1:  # a lone point has no line or band
        style.update(marker="o", markersize=4)
        axes.errorbar(x, curve.mean, curve.error, **style)
    else:
        axes.plot(x, curve.mean, **style)
        low, high = curve.mean - curve.error, curve.mean + curve.error
        axes.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)


def finish_axes(axes: Axes, title: str, wall_clock: bool) -> None:
    axes.set_title(title)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
    axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 2.5, 5, 10]))
    if not wall_clock:
        axes.xaxis.set_major_formatter(lambda steps, _: tables.short_count(steps))


def task_panel(
    axes: Axes, methods: Methods, task: str, metrics: list[str], wall_clock: bool = False
) -> None:
    """The first metric is drawn solid, and a second dashed."""
    cells = {name: tasks[task] for name, tasks in methods.items() if task in tasks}
    for name, runs in cells.items():
        for metric, dashes in zip(metrics, ["-", "--"], strict=False):
            curve = scores.mean_curve(runs, metric)
            draw(axes, curve, wall_clock, linestyle=dashes, **look(methods, name))
    seeds = tables.plural(tables.seed_count(cells.values()), "seed")
    finish_axes(axes, f"{task} ({seeds})", wall_clock)


def save(figure: Figure, methods: Methods, noun: str, path: Path) -> None:
    labels = [
        f"{name} ({tables.plural(len(tasks), noun)}, "
        f"{tables.plural(tables.seed_count(tasks.values()), 'seed')})"
        for name, tasks in methods.items()
    ]
    labels = [textwrap.fill(label, 70) for label in labels]
    width, height = figure.get_size_inches()
    columns = max(1, min(int(width / (0.6 + 0.066 * min(max(map(len, labels)), 70))), len(labels)))
    rows = math.ceil(len(labels) / columns)
    figure.set_size_inches(width, height + 0.2 * rows * (1 + max(s.count("\n") for s in labels)))
    handles = [Line2D([], [], **look(methods, name)) for name in methods]
    figure.legend(handles, labels, loc="outside lower center", ncols=math.ceil(len(labels) / rows))
    figure.savefig(path)


def x_label(wall_clock: bool) -> str:
    return "Wall-clock minutes" if wall_clock else "Environment steps"


def task_grid(figure: Any, methods: Methods, metric: str, label: str, wall_clock: bool) -> None:
    tasks = all_tasks(methods)
    columns = min(len(tasks), 4)
    for i, task in enumerate(tasks):
        axes = figure.add_subplot(math.ceil(len(tasks) / 4), columns, i + 1)
        task_panel(axes, methods, task, [metric], wall_clock)
        axes.set_xlabel(x_label(wall_clock) if i >= len(tasks) - columns else "")
        axes.set_ylabel(label if i % columns == 0 else "")


def figure_1(methods: Methods, metric: str, wall_clock: bool, path: Path) -> None:
    count = len(all_tasks(methods))
    size = max(2.9 * min(count, 4), 5.2), 2.7 * math.ceil(count / 4)
    figure = Figure(size, layout="constrained")
    label = "Evaluation return" if metric == TEST else "Training return"
    task_grid(figure, methods, metric, label, wall_clock)
    save(figure, methods, "task", path)


def figure_2(methods: Methods, wall_clock: bool, path: Path) -> None:
    count = len(all_tasks(methods))
    width, rows = 2.4 * min(count, 4), math.ceil(count / 4)
    side = (1, 2) if rows == 1 else (2, 1)
    figure = Figure((width + 3.2 * side[1], max(1.9 * rows, 2.7)), layout="constrained")
    games, means = figure.subfigures(1, 2, squeeze=False, width_ratios=[width, 3.2 * side[1]])[0]
    task_grid(games, methods, TEST, "Test return", wall_clock)
    panels = means.subplots(*side, sharey=True)
    for axes, metric, title in zip(panels, [TEST, TRAIN], ["Unseen", "Training"], strict=True):
        for name, tasks in methods.items():
            draw(axes, scores.normalised_curve(tasks, metric), wall_clock, **look(methods, name))
        axes.set(xlabel=x_label(wall_clock), ylabel="Mean normalised score")
        finish_axes(axes, f"{title} levels", wall_clock)
    save(figure, methods, "game", path)


def figure_3(methods: Methods, games: list[str], path: Path) -> None:
    games = games or sorted(all_tasks(methods), key=lambda game: game not in NAMED_IN_FIGURE_3)[:4]
    figure = Figure((max(2.9 * len(games), 5.2), 4.8), layout="constrained")
    top, bottom = figure.subplots(2, len(games), squeeze=False)
    for game, entropy_axes, return_axes in zip(games, top, bottom, strict=True):
        task_panel(entropy_axes, methods, game, [ENTROPY])
        task_panel(return_axes, methods, game, [TEST, TRAIN])
        return_axes.set(title="", xlabel=x_label(False))
    top[0].set_ylabel("Trajectory entropy (nats)")
    bottom[0].set_ylabel("Return")
    styles = [Line2D([], [], color="0.3", linestyle=dashes) for dashes in ("-", "--")]
    bottom[0].legend(styles, ["unseen levels", "training levels"], fontsize=8)
    save(figure, methods, "game", path)


def intervals(methods: Methods, aggregates: tables.Table, path: Path) -> None:
    figure = Figure((7, 0.9 + 0.36 * len(aggregates)), layout="constrained")
    axes, labels = figure.subplots(), []
    for y, (name, steps, tasks, seeds, _, iqm, low, high) in enumerate(aggregates[1:]):
        colour = look(methods, name)["color"]
        axes.plot([low, high], [y, y], color=colour, alpha=0.5, linewidth=9, solid_capstyle="butt")
        axes.plot(iqm, y, "|", color=colour, markersize=14, markeredgewidth=2)
        counts = f"{steps} steps, {tables.plural(tasks, 'task')}, {tables.plural(seeds, 'seed')}"
        labels.append(f"{textwrap.shorten(name, 60)}\n{counts}")
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    axes.set(
        ylim=(len(labels) - 0.5, -0.5), xlabel="IQM of the normalised score, with 95% interval"
    )
    axes.grid(False, axis="y")
    figure.savefig(path)


def table_picture(table: tables.Table, path: Path) -> None:
    cells = [[textwrap.fill(cell, 22) for cell in row] for row in table]
    cells[0] = ["\n(".join(textwrap.fill(x, 22) for x in title.split(" (")) for title in table[0]]
    heights = [0.08 + 0.15 * max(cell.count("\n") + 1 for cell in row) for row in cells]
    figure = Figure((1.4 * len(cells[0]), sum(heights) + 0.1))
    y, total = 0.05, sum(heights) + 0.1
    for i, (row, height) in enumerate(zip(cells, heights, strict=True)):
        if i in (0, 1, len(paper.GAMES) + 1):
            figure.add_artist(Line2D([0, 1], [1 - y / total] * 2, color="black", linewidth=0.7))
        for j, cell in enumerate(row):
            x, align = ((j + 0.5) / len(row), "center") if j else (0.005, "left")
            colour = "0.4" if cells[0][j].startswith("Paper") else "black"
            figure.text(
                x, 1 - (y + height / 2) / total, cell, ha=align, va="center", color=colour, size=8
            )
        y += height
    figure.savefig(path)
