import struct
import sys
from itertools import combinations

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import RendererAgg

from fedcvr_ray.analysis.charts.chart import Axis, Chart, Heat, Panel, Series, Style
from fedcvr_ray.analysis.contents import sections
from fedcvr_ray.analysis.drawing import drawn, png_and_pdf
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.statistics import summary


def charts(tables):
    return {chart.name: chart for section in sections(Evidence(tables)) for chart in section.charts}


class TextRecorder(RendererAgg):
    """Records each text that is really drawn; a figure also holds hidden tick labels."""

    def __init__(self, figure):
        super().__init__(*figure.bbox.size, figure.dpi)
        self.texts = []
        for text in figure.findobj(matplotlib.text.Text):
            text.set_gid(text)
        figure.draw(self)

    def open_group(self, name, gid=None):
        if name == "text":
            self.texts.append((gid.get_text(), gid.get_window_extent(self).padded(-2)))


def legible_texts(chart):
    """The chart's texts, after checking that each lies within the figure and clear of the rest."""
    with drawn(chart) as figure:
        boxes = TextRecorder(figure).texts
    assert len(boxes) > len(chart.panels)
    assert figure.get_figwidth() == 3.5
    assert figure.get_figheight() < 9
    for text, box in boxes:
        assert figure.bbox.contains(*box.min), (chart.name, text)
        assert figure.bbox.contains(*box.max), (chart.name, text)
    clashes = [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)]
    assert not clashes, chart.name
    return [text for text, _ in boxes]


def test_no_text_overlaps_or_is_clipped_and_no_panel_is_empty(shaped, shape):
    for chart in charts(shaped(shape)).values():
        for panel in chart.panels:
            assert panel.x.label
            assert panel.y.label or panel.y.categories
            values = (
                [panel.heat.values]
                if panel.heat
                else [s.y for s in panel.series if s.x is not None]
            )
            assert any(np.isfinite(np.asarray(each, float)).any() for each in values)
        legible_texts(chart)


LONG = ["WWMM" * 30, "a hospital with a very long name, " * 5, "$\\bad{ 50% & x_1$"]
POINTS = Style("#123456", (), "o")


def hard_charts():
    close = (1, 1.01, 1.02, 5, 100_000, 120_000)
    x, y = Axis(LONG[1], log=True, ticks=close), Axis(LONG[0], log=True)
    lines = [Series(name, POINTS, close, np.geomspace(1e-9, 1e5, 6)) for name in LONG]
    yield Chart("twelve", "", [Panel(LONG[at % 3], x, y, lines) for at in range(12)])
    wide = [Series("", POINTS, [0, 250_000], [-123_456, 654_321])]
    yield Chart("apart", "", [Panel(name, Axis(name), Axis(name), wide) for name in LONG], 2)
    flat = [Series("", POINTS, [3], [0.5])]
    yield Chart("one point", "", [Panel("", Axis("x", log=True), Axis("y", log=True), flat)])
    zeros = [Series("", POINTS, [1, 2], [0, np.nan])]
    yield Chart("nothing positive", "", [Panel("", Axis("x"), Axis("y", log=True), zeros)])
    names = Axis("Site", categories=tuple(LONG))
    heat = Heat(np.array([[0.1, np.nan, -0.2]] * 3), [["0.10", "", "-0.20"]] * 3)
    yield Chart("heat", "", [Panel(LONG[1], names, names, heat=heat)])


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("chart", list(hard_charts()), ids=lambda chart: chart.name)
def test_long_names_and_crowded_ticks_stay_legible(chart):
    assert "…" not in legible_texts(chart)


def test_files_are_fit_for_a_paper_whatever_the_callers_style():
    chart = Chart("c", "", [Panel(LONG[2], Axis("σ"), Axis("y"), [Series("_a", POINTS, [1], [2])])])
    files = png_and_pdf(chart)
    assert {LONG[2], "_a"} <= set(legible_texts(chart))
    assert struct.unpack(">I", files[0][16:20]) == (3.5 * 300,)
    assert b"/CIDFontType2" in files[1] and b"/Type3" not in files[1]
    theirs = {"text.usetex": True, "savefig.bbox": "tight", "font.size": 30, "pdf.fonttype": 3}
    with matplotlib.rc_context(theirs):
        before = matplotlib.rcParams.copy(), "matplotlib.pyplot" in sys.modules
        assert png_and_pdf(chart) == files
        assert dict.__eq__(before[0], matplotlib.rcParams)  # A plain == would choose a backend.
        assert before[1] == ("matplotlib.pyplot" in sys.modules)


def test_the_default_study_has_each_figure(shaped):
    assert set(charts(shaped("default"))) == {
        "by_clients", "by_sigma", "by_epsilon", "heat_map", "convergence", "curves", "importance",
        "partition", "cost",
    }  # fmt: skip


def test_one_run_has_no_figure_of_a_sweep(shaped):
    assert not [name for name in charts(shaped("one run")) if name.startswith(("by_", "heat"))]


def test_plotted_values_are_the_tables_values(shaped):
    tables = shaped("default")
    found = charts(tables)
    means = summary(tables).set_index(["strategy", "sigma", "clients"]).sort_index()
    panel = next(panel for panel in found["by_clients"].panels if panel.title == "σ = 1.1")
    series = next(series for series in panel.series if series.label == "FedCVR")
    assert panel.x.log
    assert np.allclose(series.y, means.auc_mean["fedcvr", 1.1])
    assert np.allclose(series.y_range[1], (means.auc_mean + means.auc_std)["fedcvr", 1.1])
    assert np.allclose(
        found["heat_map"].panels[0].heat.values, means.auc_mean["fedavg"].unstack().T
    )
    runs = tables.runs.query("strategy == 'fedavg' and sigma == 0 and clients == 5").run_id
    by_round = tables.rounds[tables.rounds.run_id.isin(runs)].groupby("round").auc
    curve = found["convergence"].panels[0].series[0]
    assert np.allclose([curve.y, *curve.y_range], [by_round.mean(), by_round.min(), by_round.max()])


def test_equal_axes_share_limits_that_hold_every_bar():
    x, y = Axis("x", log=True, ticks=(10, 100)), Axis("y")
    low = Series("", POINTS, [10, 100], [0.25, 0.5], y_range=([0.1, 0.4], [0.3, 0.6]))
    level = Series("", POINTS, None, 0.9)
    own = Panel("", x, Axis("risk", limits=(0, 0.2)), [low])
    with drawn(Chart("", "", [Panel("", x, y, [low]), Panel("", x, y, [level]), own])) as figure:
        first, second, third = (axes.get_ylim() for axes in figure.axes)
        assert {axes.get_xscale() for axes in figure.axes} == {"log"}
    assert first == second == pytest.approx((0.1 - 0.048, 0.9 + 0.048))
    assert third == pytest.approx((-0.012, 0.212))


def test_a_strategy_keeps_its_colour(shaped):
    colours = {
        (series.label[:6], series.style.colour)
        for shape in ("default", "six axes", "equal epsilon")
        for chart in charts(shaped(shape)).values()
        for panel in chart.panels
        for series in panel.series
        if series.label.startswith("Fed")
    }
    assert len(colours) == len({colour for _, colour in colours}) == 2


def test_baselines_are_reference_lines(shaped):
    for panel in charts(shaped("equal epsilon"))["by_epsilon"].panels:
        assert {s.label for s in panel.series if s.x is None} == {"pooled-logistic", "site-only"}


def test_a_baseline_that_ran_once_is_a_reference_at_every_client_count(made_up):
    arms = {"swept": {"clients": [5, 50], "sigma": [0, 1]}, "pooled": {"strategy": "pooled"}}
    tables = made_up(arms, rounds=2)
    tables.cells.loc[tables.cells.arm == "pooled", "clients"] = 5
    assert [panel.series[0].label for panel in charts(tables)["by_sigma"].panels] == ["pooled"] * 2


def test_real_and_synthetic_clients_never_share_a_panel(shaped):
    found = charts(shaped("scaling"))
    for panel in found["by_clients"].panels:
        assert len({series.label for series in panel.series}) == 1
    assert "outside the privacy guarantee" in found["signal_to_noise"].caption


def test_a_figure_says_what_it_leaves_out(shaped):
    convergence = charts(shaped("six axes"))["convergence"]
    shown = sum(len(panel.series) for panel in convergence.panels)
    assert f"Shown: {shown} of 64 configurations" in convergence.caption
