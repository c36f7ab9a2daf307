"""The report's learning curves, and the picture of Table 1."""

import textwrap
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from . import paper, scores, tables
from .methods import Methods, all_tasks, finished
from .page import GREY, Page
from .run_folders import ENTROPY, TEST, TRAIN, TRAINING, Run

NAMED_IN_FIGURE_3 = ["dodgeball", "chaser", "leaper"]
AXIS_LABELS = {TEST: "Evaluation return", TRAINING: "Training return", ENTROPY: "Entropy (nats)"}
UNFINISHED: dict[str, Any] = {"linestyle": ":", "linewidth": 0.9, "markerfacecolor": "white"}


class Panel(NamedTuple):
    task: str | None  # None is the mean normalised score
    metric: str  # drawn solid
    label: str  # of the y axis
    dashed: str | None = None  # a second metric
    title: str | None = None  # by default the task


def draw(axes: Axes, curve: scores.Curve | None, wall_clock: bool, style: dict[str, Any]) -> None:
    if curve is None:
        return
    x = curve.seconds / 60 if wall_clock else curve.steps
    if len(x) == 1:  # a lone point has no line or band
        lone: dict[str, Any] = {"marker": "o", "markersize": 3, "markevery": None}
        axes.errorbar(x, curve.mean, curve.error, **style | lone)
        return
    axes.plot(x, curve.mean, **style)
    if style["color"] != GREY["color"]:
        low, high = curve.mean - curve.error, curve.mean + curve.error
        axes.fill_between(x, low, high, color=style["color"], alpha=0.16, linewidth=0)


def draw_runs(axes: Axes, runs: list[Run], panel: Panel, wall_clock: bool, look: dict) -> None:
    """The mean of the finished runs, and each unfinished one alone."""
    done = [run for run in runs if run.finished]
    draw(axes, scores.mean_curve(done, panel.metric), wall_clock, look)
    if panel.dashed:
        draw(axes, scores.mean_curve(done, panel.dashed), wall_clock, look | {"linestyle": "--"})
    for run in runs:
        if not run.finished:
            draw(axes, scores.mean_curve([run], panel.metric), wall_clock, look | UNFINISHED)


def holders(methods: Methods, panel: Panel) -> list[tuple[str, Run]]:
    """The runs that the panel shows, with their labels."""
    return [
        (label, run)
        for label, run in tables.labelled_runs(methods)
        if panel.metric in run.curves
        and (run.task == panel.task if panel.task else run.finished and paper.score_range(run.task))
    ]


def legend(page: Page, methods: Methods, panels: list[Panel]) -> list[tuple[str, dict[str, Any]]]:
    shown = [pair for panel in panels for pair in holders(methods, panel)]
    labels, done, entries = {label for label, _ in shown}, finished(methods), []
    for label in (label for label in page.highlighted if label in labels):
        seeds = tables.seed_count(done[label].values()) if label in done else None
        text = f"{label} ({tables.plural(seeds, 'seed')})" if seeds and page.counts_seeds else label
        entries.append((text, page.look(label)))
    if others := labels.difference(page.highlighted):
        entries.append((tables.plural(len(others), "other"), GREY))
    if any(panel.dashed for panel in panels):
        entries.append(("training levels", {"color": "0.3", "linestyle": "--"}))
    if not all(run.finished for _, run in shown):
        entries.append(("unfinished run", {"color": "0.3"} | UNFINISHED))
    return entries


def curves(
    page: Page, methods: Methods, panels: list[Panel], wall_clock: bool = False, most: int = 4
) -> Figure | None:
    """Up to `most` panels in a row. Those with nothing to show are left out."""
    if not (panels := [panel for panel in panels if holders(methods, panel)]):
        return None
    columns, done = page.columns(min(len(panels), most)), finished(methods)
    figure, grid = page.grid(len(panels), columns)
    for i, (axes, panel) in enumerate(zip(grid, panels, strict=True)):
        for label, tasks in methods.items():
            if panel.task:
                draw_runs(axes, tasks.get(panel.task, []), panel, wall_clock, page.look(label))
            else:
                mean = scores.normalised_curve(done.get(label, {}), panel.metric)
                draw(axes, mean, wall_clock, page.look(label))
        axes.set_title(page.wrap(panel.title or panel.task or "", 0.72 / columns))
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))
        if not wall_clock:
            axes.xaxis.set_major_formatter(lambda steps, _: tables.short_count(steps))
        if i % columns == 0 or panel.label != panels[i - 1].label:
            axes.set_ylabel(
                panel.label.replace("/", "/\n") if len(panel.label) > 18 else panel.label
            )
        if i >= len(panels) - columns:
            axes.set_xlabel("Minutes" if wall_clock else "Environment steps")
    page.legend(figure, legend(page, methods, panels))
    return figure


def per_task(methods: Methods, metric: str) -> list[Panel]:
    return [Panel(task, metric, AXIS_LABELS[metric]) for task in all_tasks(methods)]


def side_by_side(methods: Methods, metrics: list[str]) -> list[Panel]:
    return [Panel(task, metric, metric) for task in all_tasks(methods) for metric in metrics]


def figure_2(methods: Methods) -> list[Panel]:
    means = [(TEST, "All, unseen levels"), (TRAIN, "All, training levels")]
    return per_task(methods, TEST) + [Panel(None, x, "Normalised score", title=t) for x, t in means]


def figure_3(methods: Methods, games: list[str]) -> list[Panel]:
    games = games or sorted(all_tasks(methods), key=lambda game: game not in NAMED_IN_FIGURE_3)[:4]
    entropy = [Panel(game, ENTROPY, AXIS_LABELS[ENTROPY]) for game in games]
    return entropy + [Panel(game, TEST, "Return", dashed=TRAIN) for game in games]


def table_picture(table: tables.Table) -> Figure:
    """As wide as its columns need."""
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
    return figure
