"""The look of the report's figures: their size, type, colours and legends, and their files."""

import dataclasses
import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

STYLE: dict[Any, Any] = {
    "axes.formatter.limits": (-3, 5),
    "axes.formatter.useoffset": False,
    "axes.axisbelow": True,
    "axes.grid": True,
    "axes.linewidth": 0.6,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 8,
    "figure.labelsize": 8,
    "figure.titlesize": 8,
    "font.size": 8,
    "grid.color": "0.92",
    "legend.columnspacing": 1.2,
    "legend.fontsize": 7,
    "legend.frameon": False,
    "lines.linewidth": 1.2,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "savefig.dpi": 250,
    "svg.hashsalt": "eapo",
    "text.parse_math": False,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
}
mpl.rcParams.update(STYLE)
# Okabe and Ito's palette, which colour-blind readers can tell apart
COLOURS = ["#D55E00", "#0072B2", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"]
MARKERS = ["", "o", "s", "^", "v", "D", "x"]
GREY: dict[str, Any] = {"color": "0.75", "linewidth": 0.6, "zorder": 1.5}
WIDTHS = {"column": 3.25, "page": 6.75}  # inches, in a two-column paper
UNDATED: dict[str, Any] = {"png": {}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
CHARACTERS_PER_INCH = 16  # of 7-point type


@dataclasses.dataclass
class Page:
    out: Path
    width: float  # inches
    formats: list[str]
    highlighted: list[str]  # the methods that get a colour and a place in the legend
    counts_seeds: bool = True  # in the legend

    def look(self, label: str) -> dict[str, Any]:
        if label not in self.highlighted:
            return dict(GREY)
        lap, place = divmod(self.highlighted.index(label), len(COLOURS))
        marker = MARKERS[lap % len(MARKERS)]
        return {"color": COLOURS[place], "marker": marker, "markersize": 2.5, "markevery": 0.2}

    def wrap(self, text: str, share: float = 1) -> str:
        """Into lines that fit this share of the width."""
        return textwrap.fill(text, max(int(share * self.width * CHARACTERS_PER_INCH), 8))

    def figure(self, height: float) -> Figure:
        return Figure((self.width, height), layout="constrained")

    def columns(self, panels: int, narrowest: float = 1.6) -> int:
        return min(panels, max(int(self.width / narrowest), 1))

    def grid(self, panels: int, columns: int, height: float = 0) -> tuple[Figure, list[Axes]]:
        rows = math.ceil(panels / columns)
        figure = self.figure(0.3 + rows * (height or min(0.3 + 0.65 * self.width / columns, 2.3)))
        return figure, [figure.add_subplot(rows, columns, i + 1) for i in range(panels)]

    def legend(self, figure: Figure, entries: list[tuple[str, dict[str, Any]]]) -> None:
        """Below the panels, in as many columns as fit. The figure grows to make room."""
        every_marker: dict[str, Any] = {"markevery": None}
        handles = [Line2D([], [], **look | every_marker) for _, look in entries]
        labels = [self.wrap(label, 1 - 0.6 / self.width) for label, _ in entries]
        renderer = FigureCanvasAgg(figure).get_renderer()
        for columns in range(min(len(labels), 7), 0, -1):
            legend = figure.legend(handles, labels, loc="outside lower center", ncols=columns)
            box = legend.get_window_extent(renderer)
            if box.width / figure.dpi < self.width - 0.05 or columns == 1:
                break
            legend.remove()
        figure.set_figheight(figure.get_figheight() + box.height / figure.dpi)

    def save(self, figure: Figure | None, name: str, caption: str) -> str:
        """Returns the Markdown that shows the figure, if there is one."""
        if figure is None:
            return ""
        for suffix in self.formats:
            figure.savefig(self.out / f"{name}.{suffix}", metadata=UNDATED[suffix])
            figure.set_layout_engine("none")  # once is enough
        return f"{caption}\n\n![{name}]({name}.png)\n"
