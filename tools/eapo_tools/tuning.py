"""The pictures of a ranking: its scores, and how they depend on each flag and each pair."""

import itertools
from collections import defaultdict
from typing import Any

import numpy as np
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from . import tables
from .methods import any_run, differing, show
from .page import COLOURS, Page
from .ranking import Entry, Ranking, script_and_preset

MOST_TICKS = 8  # a numeric flag with more values, as from a random search, gets a true scale
MOST_PAIRS = 15


def score_name(ranking: Ranking) -> str:
    return "IQM of the return" if len(ranking.tasks) == 1 else "IQM of the normalised score"


def run_scores(entry: Entry) -> np.ndarray:
    return np.concatenate(list(entry.scores.values()))


def intervals(page: Page, ranking: Ranking) -> Figure:
    """Each entry's IQM, with its interval or else its runs."""
    labels = [page.wrap(entry.label, 0.5) for entry in ranking.entries]
    lines = max(label.count("\n") + 1 for label in labels)
    figure = page.figure(0.55 + len(labels) * (0.06 + 0.115 * lines))
    axes = figure.subplots()
    for y, entry in enumerate(ranking.entries):
        colour = page.look(entry.label)["color"] if entry.label in page.highlighted else "0.45"
        if np.isnan(entry.iqm.low):
            x = run_scores(entry)
            axes.plot(x, np.full(len(x), y), "o", color=colour, alpha=0.45, markersize=3, mew=0)
        else:
            axes.barh(
                y, entry.iqm.high - entry.iqm.low, 0.5, entry.iqm.low, color=colour, alpha=0.45
            )
        axes.plot(entry.iqm.value, y, "|", color=colour, markersize=9, markeredgewidth=1.6)
    axes.use_sticky_edges = False
    axes.set_yticks(range(len(labels)), labels)
    axes.set(ylim=(len(labels) - 0.5, -0.5), xlabel=score_name(ranking))
    axes.locator_params("x", nbins=round(page.width))
    axes.grid(False, axis="y")
    return figure


def tuned(ranking: Ranking) -> tuple[list[Entry], list[str]]:
    """The largest set of entries that share a script and a preset, and its varying flags."""
    alike = defaultdict(list)
    for entry in ranking.entries:
        alike[script_and_preset(any_run(entry.tasks))].append(entry)
    entries = max(alike.values(), key=len)
    varied = differing([any_run(entry.tasks) for entry in entries])
    return entries, [flag for flag in ranking.flags if flag in varied]


def place(axis: Any, entries: list[Entry], flag: str) -> tuple[np.ndarray, bool]:
    """Lay the flag's values along the axis. Returns each entry's place, and if it is a tick."""
    values = [entry.settings.get(flag) for entry in entries]
    numeric = all(isinstance(value, int | float) for value in values)
    keys: list[Any] = values if numeric else list(map(show, values))
    ticks = sorted(set(keys))
    axis.set_label_text(flag)
    if numeric and len(ticks) > MOST_TICKS:
        if 0 < 20 * ticks[0] < ticks[-1]:
            axis.axes.set(**{f"{axis.axis_name}scale": "log"})
            axis.set_major_formatter("{x:g}")
            axis.set_minor_locator(NullLocator())
        return np.array(values), False
    labels = [show(tick) for tick in ticks]
    crowded = axis.axis_name == "x" and len(labels) * max(map(len, labels)) > 20
    slant: Any = {"rotation": 40, "ha": "right", "rotation_mode": "anchor"} if crowded else {}
    axis.set_ticks(range(len(ticks)), labels, **slant)
    return np.array([ticks.index(key) for key in keys]), True


def sensitivity(page: Page, ranking: Ranking) -> Figure | None:
    """A dot for each setting, and a line through the best at each value."""
    entries, flags = tuned(ranking)
    if not flags:
        return None
    figure, grid = page.grid(len(flags), columns := page.columns(len(flags)))
    iqms = np.array([entry.iqm.value for entry in entries])
    for i, (axes, flag) in enumerate(zip(grid, flags, strict=True)):
        x, on_ticks = place(axes.xaxis, entries, flag)
        axes.plot(x, iqms, "o", color=COLOURS[1], markersize=3.5, alpha=0.7, mew=0)
        if on_ticks:
            axes.plot([iqms[x == tick].max() for tick in range(x.max() + 1)], color=COLOURS[1])
        if len(flags) == 1:
            for at, runs in zip(x, map(run_scores, entries), strict=True):
                axes.plot(np.full(len(runs), at), runs, "_", color="0.6", markersize=4, zorder=1.5)
        axes.margins(x=0.1)
        axes.locator_params("y", nbins=4)
        if i % columns == 0:
            axes.set_ylabel(score_name(ranking).replace("the norm", "the\nnorm"))
    return figure


def crosses(entries: list[Entry], *flags: str) -> bool:
    """Whether the two flags form part of a grid, or of a random search."""
    cells = {tuple(show(entry.settings.get(flag)) for flag in flags) for entry in entries}
    counts = [len(set(values)) for values in zip(*cells, strict=True)]
    return len(cells) > min(max(counts), MOST_TICKS)


def heat_maps(page: Page, ranking: Ranking) -> Figure | None:
    """For each pair of flags, the best score among the settings with those two values."""
    entries, flags = tuned(ranking)
    pairs = [pair for pair in itertools.combinations(flags, 2) if crosses(entries, *pair)]
    if not 0 < len(pairs) <= MOST_PAIRS:
        return None
    figure, grid = page.grid(len(pairs), page.columns(len(pairs), 2.2), height=1.9)
    iqms = np.array([entry.iqm.value for entry in entries])
    scale = Normalize(iqms.min(), iqms.max())
    image: Any
    for axes, (first, second) in zip(grid, pairs, strict=True):
        (x, x_ticks), (y, y_ticks) = (
            place(axis, entries, flag) for axis, flag in [(axes.xaxis, first), (axes.yaxis, second)]
        )
        axes.grid(False)
        if not (x_ticks and y_ticks):
            image = axes.scatter(x[::-1], y[::-1], 20, iqms[::-1], norm=scale)  # the best on top
            continue
        best = np.full((y.max() + 1, x.max() + 1), np.nan)
        np.fmax.at(best, (y, x), iqms)
        image = axes.pcolormesh(range(x.max() + 1), range(y.max() + 1), best, norm=scale)
        if (x.max() + 1) * page.columns(len(pairs), 2.2) * 0.55 < page.width:  # room for numbers
            for row, column in np.argwhere(np.isfinite(best)).tolist():
                colour = "black" if scale(value := best[row, column]) > 0.55 else "white"
                axes.text(
                    column,
                    row,
                    tables.as_text(value),
                    ha="center",
                    va="center",
                    color=colour,
                    size=7,
                )
    figure.colorbar(image, ax=grid, label="IQM", fraction=0.04, aspect=25)
    return figure
