"""The rule on small counts, checked against the patients behind each figure that is shown."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import fedcvr_ray
from fedcvr_ray.results.disclosure import shareable_tables

QUICK = {"model": "linear", "rounds": 3, "server_lr": 0.2}


def small(count):
    return (count > 0) & (count < 5)


def parts(kind, rows):
    """The sets of rows that every figure of these rows rests on."""
    if kind != "survival":
        return [rows]
    event = rows.label == 1
    return [rows[event], rows[~event], rows[~event & (rows.time == 30)]]


def rests_on_few(sets):
    return any(small(rows.person.nunique()) for rows in sets)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(st.sampled_from([2, 8, 25, 60, 200]), min_size=1, max_size=5),
    st.sampled_from([1, 3]),
    st.integers(0, 99),
)
def test_no_figure_nor_any_total_less_the_shown_rests_on_few(
    data, make_cohort, kind, sizes, visits, seed
):
    rows = make_cohort(40, *sizes, seed=seed, visits=visits)
    results = fedcvr_ray.run(**data(kind, rows), **QUICK)
    tested = results.predictions()
    tested = tested.join(rows[["person", "sex"]].iloc[tested.row - 1].reset_index(drop=True))
    shared, loss = shareable_tables(results), "mse" if kind == "number" else "log_loss"
    run = shared.runs.iloc[0]
    assert np.isnan(run[loss]) == rests_on_few(parts(kind, tested))
    if np.isnan(run[loss]):
        assert shared.sites.empty and shared.curves.empty and shared.confusion.empty
        assert shared.rounds[loss].isna().all()
        return

    for table, key, column in ((shared.sites, "site", "site"), (shared.subgroups, "group", "sex")):
        table = table[table[key].isin(tested[column])].set_index(key)
        for figure in {loss, "accuracy"} & {*table}:
            shown = table.index[table[figure].notna()]
            groups = [tested[tested[column] == name] for name in shown]
            for own in [*groups, tested[~tested[column].isin(shown)]]:
                if figure == "accuracy" and len(shown):
                    assert not rests_on_few(g for _, g in own.groupby(own.label == own.predicted))
                assert not rests_on_few(parts(kind, own))
        if kind == "classes":
            for name in table.index[table.auc.notna()]:
                own = tested[tested[column] == name]
                assert not rests_on_few(each for _, each in own.groupby("label"))

    if kind == "classes" and len(shared.confusion):
        cells = shared.confusion.dropna(subset="rows").set_index(["observed", "predicted"]).index
        people = tested.groupby(["label", "predicted"]).person.nunique()
        assert not small(people.reindex(cells)).any()
        rest = tested[~tested.set_index(["label", "predicted"]).index.isin(cells)]
        if not np.isnan(run.accuracy):
            assert not rests_on_few(g for _, g in rest.groupby(rest.label == rest.predicted))
    elif kind != "classes":
        by_curve = dict(list(shared.curves.dropna(subset="y").groupby("curve")))
        bins = by_curve.get("residual", by_curve.get("risk_bins"))
        if bins is not None:
            score = tested.predicted if kind == "number" else tested.risk
            ordered, sizes = tested.loc[score.sort_values().index], bins.drop_duplicates("x").rows
            assert sizes.sum() == len(tested)
            for _, own in ordered.groupby(np.repeat(sizes.index, sizes.astype(int))):
                assert not rests_on_few(parts(kind, own))
        if "observed_risk" in by_curve:
            events = tested[tested.label == 1]
            steps = np.searchsorted(by_curve["observed_risk"].x, events.time)
            assert not rests_on_few(own for _, own in events.groupby(steps))


def test_large_groups_are_shown_as_they_are(data, make_cohort, kind):
    results = fedcvr_ray.run(**data(kind, make_cohort(4000, 3000)), strategy="pooled-logistic")
    shared, lead = shareable_tables(results), results.runs.report_metric[0]
    assert shared.runs[lead][0] == results.runs[lead][0]
    assert shared.sites[lead].tolist() == results.sites[lead].tolist()
    table, column = ("confusion", "rows") if kind == "classes" else ("curves", "y")
    # Of the highest risks, few reach the horizon, so the last two bins are merged.
    ours, whole = (getattr(each, table)[column][:8].tolist() for each in (shared, results))
    assert ours == pytest.approx(whole)
    assert not {"fewest_patients", "event_free", "unusual"} & {*shared.sites, *shared.curves}


def test_a_number_that_few_have_is_not_given_away(data, cohort):
    first = fedcvr_ray.run(**data("number"), **QUICK).predictions()
    unusual = first.groupby("site").head(2).query("site != 'h0'").row.tolist()
    unusual += first.query("site == 'h0'").row[:20].tolist()
    rows = cohort.assign(stay=cohort.stay.where((cohort.index + 1).isin(unusual), 20))
    sites = shareable_tables(fedcvr_ray.run(**data("number", rows), **QUICK)).sites
    assert sites.mse.notna().tolist() == [True, False, False, False]


def test_a_rare_class_is_named_nowhere(data, cohort, tmp_path):
    rows = cohort.assign(grade=cohort.grade.mask(cohort.index % 300 == 7, "kuru"))
    codes = ["mild", "kuru", "moderate", "severe"]
    results = fedcvr_ray.run(**data("classes", rows, codes=codes), **QUICK)
    assert "kuru" in set(results.confusion.observed)
    results.model().save(tmp_path / "model.safetensors")
    results.report().save(tmp_path)
    for path in tmp_path.rglob("*.*"):
        assert b"kuru" not in path.read_bytes(), path
    predicted = fedcvr_ray.load_model(tmp_path / "model.safetensors").predict(rows[:3])
    assert predicted.filter(like="probability").sum(axis=1).tolist() == pytest.approx([1] * 3)
