"""What the report's figures show, and that it fits."""

import itertools
import re

import numpy as np
import pytest
from matplotlib.figure import Figure
from matplotlib.text import Text

import report
from fake_runs import write_run

pytestmark = pytest.mark.filterwarnings("error:constrained_layout")


@pytest.fixture
def drawn(monkeypatch):
    """Each figure that is saved, by its name."""
    figures, save = {}, Figure.savefig

    def keep(figure, path, **options):
        figures[path.stem] = figure
        save(figure, path, **options)

    monkeypatch.setattr(Figure, "savefig", keep)
    return figures


def write_grid(root, count):
    grid = itertools.product([0.001, 0.01, 0.1, 0.2, 0.3], [0.8, 0.9, 0.99], [0.5, 0.9])
    for tau, gamma, lam in list(grid)[:count]:
        flags = {"tau": tau, "entropy_gamma": gamma, "entropy_gae_lambda": lam}
        name = f"eapo_entropy-gae-lambda={lam}_entropy-gamma={gamma}_tau={tau}"
        write_run(root / "runs", name, "Ant-v4", 1, 1000 * tau + 100 * gamma + lam, **flags)


def legend_of(figure):
    return [text.get_text() for text in figure.legends[0].texts]


@pytest.mark.parametrize(
    ("count", "flags", "inches"),
    [
        (2, "--width column", 3.25),
        (5, "", 6.75),
        (30, "--width 3.25", 3.25),
        (12, "--highlight 12", 6.75),
    ],
)
def test_every_figure_fits_its_width_in_readable_type(count, flags, inches, tmp_path, drawn):
    write_grid(tmp_path, count)
    report.main(flags.split())
    assert {"figure1", "mujoco_entropy", "mujoco_iqm", "mujoco_sensitivity"} <= drawn.keys()
    assert ("mujoco_heat_map" in drawn) == (count > 2)
    for name, figure in drawn.items():
        box = figure.get_tightbbox()
        assert figure.get_figwidth() == inches
        assert box.x0 >= 0 and box.x1 <= inches and box.y0 >= 0, name
        assert min(text.get_size() for text in figure.findobj(Text) if text.get_text()) >= 7
        for legend in figure.legends:
            top = legend.get_window_extent().y1
            assert top < min(axes.get_tightbbox().y0 for axes in figure.axes)
            assert top < 0.45 * figure.bbox.height


def test_the_tuning_figures_show_the_best_score_at_each_value(tmp_path, drawn):
    write_grid(tmp_path, 30)
    report.main([])
    by_flag = {axes.get_xlabel(): axes for axes in drawn["mujoco_sensitivity"].axes}
    assert by_flag["tau"].lines[1].get_ydata() == pytest.approx([100.9, 109.9, 199.9, 299.9, 399.9])
    first = drawn["mujoco_heat_map"].axes[0]
    assert (first.get_xlabel(), first.get_ylabel()) == ("entropy_gae_lambda", "entropy_gamma")
    expected = 300 + np.add.outer([80, 90, 99], [0.5, 0.9])
    assert first.collections[0].get_array().data == pytest.approx(expected)
    labels = legend_of(drawn["figure1"])
    assert labels[0] == "\u03bb_H=0.9, \u03b3_H=0.99, \u03c4=0.3 (1 seed)" and labels[7:] == [
        "23 others"
    ]


def test_chosen_methods_labels_metrics_and_formats(tmp_path, drawn):
    for name, task in itertools.product("abc", ["Ant-v4", "Hopper-v4"]):
        write_run(tmp_path / "runs", name, task, 1, 5)
    flags = "--methods c a --labels $x^$ _y --tasks hopper --width column --formats pdf svg"
    report.main([*flags.split(), "--metrics", "approx_kl", "charts/episodic_return"])
    kl, returns = drawn["mujoco_metrics"].axes
    assert legend_of(drawn["mujoco_metrics"]) == ["$x^$", "_y"] and kl.get_title() == "Hopper-v4"
    assert kl.lines[0].get_ydata().tolist() == [*range(1, 11)]
    assert returns.lines[0].get_ydata()[-1] == 5
    pdf = (tmp_path / "report" / "figure1.pdf").read_bytes()
    assert re.search(rb"/MediaBox \[ 0 0 234 ", pdf) and b"/Type3" not in pdf
    assert 'width="234pt"' in (tmp_path / "report" / "figure1.svg").read_text()


def test_an_unfinished_run_is_a_dotted_line_outside_the_mean(tmp_path, drawn):
    _, log = (
        write_run(tmp_path / "runs", "a", "Ant-v4", n, 10**n) / "metrics.jsonl" for n in (1, 2)
    )
    log.write_text("".join(log.read_text().splitlines(True)[:6]))
    report.main(["--unfinished"])
    mean, partial = drawn["figure1"].axes[0].lines
    assert (mean.get_ydata()[-1], partial.get_ydata()[-1], partial.get_linestyle()) == (10, 40, ":")
    assert legend_of(drawn["figure1"]) == ["a (1 seed)", "unfinished run"]
    assert not {"mujoco_iqm", "mujoco_sensitivity", "mujoco_metrics"} & drawn.keys()
