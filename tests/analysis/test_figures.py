from itertools import combinations

import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.text import Text

from fedcvr_ray.analysis.charts.chart import Axis, Chart, Panel, Series, Style
from fedcvr_ray.analysis.contents import sections
from fedcvr_ray.analysis.drawing.layout import draw
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.statistics import summary


def charts(tables):
    return {chart.name: chart for section in sections(Evidence(tables)) for chart in section.charts}


@pytest.mark.filterwarnings("ignore:Glyph")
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
        figure = draw(chart)
        figure.set_dpi(300)
        renderer = FigureCanvasAgg(figure).get_renderer()
        boxes = [
            (t.get_text(), t.get_window_extent(renderer).padded(-2)) for t in figure.findobj(Text)
        ]
        assert figure.get_figwidth() == 3.5
        assert figure.get_figheight() < 9
        for text, box in boxes:
            assert figure.bbox.contains(*box.min), (chart.name, text)
            assert figure.bbox.contains(*box.max), (chart.name, text)
        clashes = [(a, b) for (a, one), (b, other) in combinations(boxes, 2) if one.overlaps(other)]
        assert not clashes, chart.name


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


def test_a_point_is_drawn_where_its_ticks_say():
    series = Series("", Style("#123456", None, "o"), [10, 100], [0.25, 0.75])
    axes = Axis("x", log=True, ticks=(10, 100)), Axis("y", ticks=(0.25, 0.75))
    figure = draw(Chart("test", "", [Panel("", *axes, [series])]))
    [points] = [each for each in figure.artists if each.get_color() == "#123456"]
    texts = {text.get_text(): text.get_position() for text in figure.findobj(Text)}
    assert texts["0.75"][1] < texts["0.25"][1]  # Measured from the top.
    assert points.get_ydata() == pytest.approx([texts["0.25"][1], texts["0.75"][1]], abs=3)
    assert points.get_xdata() == pytest.approx([texts["10"][0], texts["100"][0]], abs=8)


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
