"""Smaller federations, held-out groups, an existing score, the cohort and the equation."""

import re
import shutil

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from dp_accounting import GaussianDpEvent
from dp_accounting.pld import PLDAccountant
from scipy import stats
from scipy.special import expit
from sklearn.metrics import brier_score_loss, roc_auc_score

import fedcvr_ray
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.board import plain_answers
from fedcvr_ray.analysis.prose.guarantees import together
from fedcvr_ray.analysis.tables.paper_tables import equations
from fedcvr_ray.errors import InputError
from fedcvr_ray.results.assembly import records
from fedcvr_ray.results.disclosure import shareable_tables
from fedcvr_ray.study.reading import study_from
from fedcvr_ray.workflow.in_process import run_study

PRIVATE = {"strategy": "fedcvr", "mechanism": "secure", "epsilon_patient": 1}
QUICK = {"strategy": "fedavg", "model": "logistic", "rounds": 1}


def answers(results):
    evidence = Evidence(results)
    return {each.question: each for each in plain_answers(Findings(evidence), standings(evidence))}


def training_sizes(results, **settings):
    [run_id] = results.runs.query(" and ".join(f"{k} == {v}" for k, v in settings.items())).run_id
    return results.partition[results.partition.run_id == run_id].groupby("site").rows.first()


def test_sites_are_drawn_by_the_seed_and_the_test_rows_stay(hospitals, study):
    results = study(hospitals([50] * 12), site_count=[3, 6, "all"], seed=[1, 2], **QUICK)
    few, more, other = (
        set(training_sizes(results, site_count=count, seed=seed).index)
        for count, seed in ((3, 1), (6, 1), (6, 2))
    )
    assert (len(few), len(more)) == (3, 6) and few < more != other
    assert sorted(results.runs.training_rows) == [120, 120, 240, 240, 480, 480]
    tested = {tuple(results.predictions(run).row) for run in results.runs.run_id}
    assert len(tested) == 2 and list(results.cells.site_count) == [3, 6, 12]


def test_a_share_of_the_rows_trains_and_a_search_validates_within_it(hospitals, study):
    rows = hospitals([1, 5, 100, 300])
    results = study(rows, row_share=[0.25, 1], search={"client_lr": [0.1, 0.01]}, **QUICK)
    assert list(training_sizes(results, row_share=0.25)) == [1, 1, 20, 60]
    assert list(results.runs.training_rows) == [82, 325] and results.runs.test_rows.nunique() == 1


@pytest.mark.parametrize("drawn", [{"site_count": 2}, {"row_share": 0.2}])
def test_only_the_drawn_patients_shape_the_model(hospitals, study, drawn):
    rows = hospitals([10] * 4)

    def weights(rows):
        return study(rows, **drawn | QUICK).runs.weights_sha256[0]

    usual = weights(rows)
    moved = [
        weights(rows.assign(died=rows.died ^ (rows.index == at))) != usual for at in rows.index
    ]
    assert sum(moved) == study(rows, **drawn | QUICK).runs.training_rows[0] < 32


def test_the_smallest_sufficient_federation_follows_from_the_runs(hospitals, study):
    arms = [{"name": "a", "site_count": [2, 10, 30, "all"]} | PRIVATE, {"name": "pooled"}]
    results = study(hospitals([150] * 40), arm=arms, seed=list(range(6)), margin=0.02)
    runs, enough = results.runs.fillna({"site_count": 40}).set_index("seed"), None
    for count in (40, 30, 10, 2):
        loss = (
            runs[runs.arm == "pooled"].auc - runs.query(f"arm == 'a' and site_count == {count}").auc
        )
        if loss.mean() + stats.t.ppf(0.975, 5) * loss.std() * (1 / 6 + 1 / 4) ** 0.5 > 0.02:
            break
        enough = count
    question = "How many hospitals are needed?"
    assert enough in (10, 30) and answers(results)[question].verdict.startswith(
        f"{enough} hospitals:"
    )
    results.runs["margin"] = 0.0
    assert answers(results)[question].verdict.startswith("None of the sizes tried, up to all 40")
    alone = study(hospitals([150] * 4), site_count=[2, 3], **QUICK)
    assert "cannot tell without pooled-logistic" in answers(alone)[question].verdict


def test_a_group_is_held_out_whole_and_its_column_is_no_feature(hospitals, study, capsys):
    rows = hospitals([60] * 6)
    features = {"age": {}, "region": {"kind": "category", "codes": ["R0", "R1", "R2"]}}
    results = study(rows, {"features": features, "sex": None}, holdout_by="region", **QUICK)
    assert list(results.runs.holdout) == ["R0", "R1", "R2"]
    assert set(results.importance.feature) == {"age"}
    assert "no run uses it as a feature" in capsys.readouterr().err
    for run in results.runs.itertuples():
        held = rows.region == run.holdout
        assert sorted(results.predictions(run.run_id).row - 1) == list(rows.index[held])
        trained = results.partition[results.partition.run_id == run.run_id].site
        assert set(trained) == set(rows.hospital[~held])


def test_a_risk_is_taken_as_it_is_and_points_are_fitted(hospitals, study):
    rows = hospitals([400] * 3).assign(points=lambda rows: rows.age // 10)
    rows.loc[::50, "truth"] = np.nan
    results = study(rows, strategy=["pooled-logistic", "column:truth", "column:points"])
    _, risk, points = results.runs.itertuples()
    test = rows.iloc[results.predictions(results.runs.run_id[0]).row - 1]
    train = rows.drop(test.index)
    filled = test.truth.fillna(train.died.mean())
    assert risk.auc == pytest.approx(roc_auc_score(test.died, filled), abs=1e-3)
    assert risk.brier == pytest.approx(brier_score_loss(test.died, filled), abs=1e-4)
    fitted = smf.logit("died ~ points", train).fit(disp=False).predict(test)
    assert points.brier == pytest.approx(brier_score_loss(test.died, fitted), abs=1e-4)
    other = study(rows.assign(truth=1 - rows.truth), strategy="column:truth")
    assert other.runs.run_id[0] != risk.run_id
    with pytest.raises(InputError, match="a score that the file already holds"):
        results.model(risk.run_id)


def test_the_stroke_trials_own_score_has_its_known_auc():
    asked = {"sites": "ist", "strategy": "column:EXPDD", "seed": list(range(42, 62))}
    results = run_study(study_from(asked, {}))
    assert results.runs.auc.mean() == pytest.approx(0.787, abs=0.005)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"site_count": 4}, "have 3 site"),
        ({"site_count": 3, "holdout": "H00"}, "have 2 site.* beside H00"),
        ({"holdout_by": "regoin"}, "holdout_by names the column 'regoin'.*Did you mean region"),
        ({"holdout_by": "region", "holdout": "H00"}, "not a value of region"),
        ({"holdout_by": "stage"}, r"row \d+ .*column stage.*one value for each site"),
        ({"strategy": "column:died"}, "is the label"),
        ({"strategy": "column:region"}, "row 1 .*'R0' is not a number"),
        ({"strategy": "column:coded"}, "row 8 .*-9 is not a risk"),
        ({"strategy": "column:"}, "names no column"),
        ({"strategy": "column:blank"}, "that column is empty"),
    ],
)
def test_what_cannot_be_done_is_refused(hospitals, study, settings, message):
    rows = hospitals([30] * 3)
    with pytest.raises(InputError, match=message):
        study(rows.assign(blank=np.nan, coded=rows.truth.mask(rows.index == 7, -9)), **settings)


def test_net_benefit_and_calibration_by_sex_follow_from_predictions(hospitals, study):
    rows = hospitals([500, 700])
    results = study(rows)
    found = results.predictions()
    for row in results.net_benefit.itertuples():
        odds, treated = row.threshold / (1 - row.threshold), found.risk >= row.threshold
        worth = found.label - (1 - found.label) * odds
        assert (row.net_benefit, row.treat_all) == pytest.approx(
            ((worth * treated).mean(), worth.mean())
        )
    for row in results.subgroups.query("attribute == 'sex'").itertuples():
        own = found[rows.sex.to_numpy()[found.row - 1] == row.group]
        slope = sm.Logit(own.label, sm.add_constant(own.logit)).fit(disp=False).params["logit"]
        expected = slope, own.label.sum() / own.risk.sum()
        assert (row.calibration_slope, row.observed_expected) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("size", [150, 600, 4000])
def test_no_two_shared_cuts_of_the_risks_differ_by_few(hospitals, study, size):
    results = study(hospitals([size] * 2))
    shared, found = shareable_tables(results), results.predictions().sort_values("risk")[::-1]
    hits = np.append(0, found.label.cumsum())
    alarms, rows = np.arange(len(hits)) - hits, len(found)
    bins = shared.curves.query("curve == 'calibration'").drop_duplicates()
    cuts = {0, *(rows - bins.rows.cumsum().astype(int)), rows}
    cuts |= {int((found.risk >= 0.5).sum())} if shared.runs.recall.notna()[0] else set()
    for row in shared.net_benefit.itertuples():
        benefits = (hits - alarms * row.threshold / (1 - row.threshold)) / rows
        [matches] = np.nonzero(abs(benefits - row.net_benefit) < 1e-12)
        assert len(matches)
        cuts |= set(matches) if len(matches) == 1 else set()
    assert not np.isin(np.diff([hits[sorted(cuts)], alarms[sorted(cuts)]]), range(1, 5)).any()
    error = abs(shared.net_benefit.net_benefit - results.net_benefit.net_benefit)[:80]
    assert error.max() < 40 / rows


def test_the_odds_ratios_of_a_converged_fit_equal_statsmodels(hospitals, study):
    rows = hospitals([700, 500])
    converged = {"strategy": "fedavg", "model": "logistic", "client_optimizer": "sgd"}
    converged |= {"local_steps": 1, "batch_size": 10_000, "client_lr": 3, "rounds": 600}
    results = study(rows, **converged)
    train = rows.drop(results.predictions().row - 1)
    fit = smf.logit("died ~ age + pressure + sex + stage", train).fit(disp=False)
    theirs = np.exp(fit.conf_int().assign(ratio=fit.params)).drop("Intercept")
    ours = results.coefficients.set_index("term").drop("intercept")
    for name, expected in theirs.iterrows():
        row = ours.loc[re.sub(r"\[T\.(.*)]", r"=\1", name)]
        assert (row.low, row.high, row.odds_ratio) == pytest.approx(tuple(expected), abs=1e-3)
    assert f"| {row.odds_ratio:.4g} | {row.low:.4g} to {row.high:.4g} |" in results.model().card
    assert study(rows, **converged | {"rounds": 2}).coefficients.low.isna().all()


def test_a_private_equation_gives_the_risks_and_no_interval_or_rare_code(hospitals, study):
    rows = hospitals([4000, 4000]).replace({"stage": {"IV": "I"}})
    rows.loc[:2, "stage"], rows.loc[::9, "pressure"] = "IV", np.nan
    results = study(rows, **PRIVATE | {"epsilon_patient": 50, "rounds": 400})
    terms, common = results.coefficients.set_index("term"), rows[3:]
    logits = terms.coefficient["intercept"]
    for term in terms[1:].itertuples():
        name, _, code = term.Index.partition("=")
        values = common[name] == code if code else common[name].fillna(term.gap_value)
        logits = logits + term.coefficient * values
    assert expit(logits).to_numpy() == pytest.approx(results.model().predict(common).risk, abs=1e-5)
    assert terms.odds_ratio[1:].to_numpy() == pytest.approx(np.exp(terms.coefficient[1:]))
    report = results.report()
    text = results.model().card + b"".join(report.tables.values()).decode()
    assert terms.low.isna().all() and "| 95% interval" not in text
    assert "stage=III" in text and not re.search(r"\bIV\b", text)


def test_a_report_of_own_data_has_one_equation_and_no_term_for_a_few_others(hospitals, study):
    rows = hospitals([300, 300]).replace({"stage": {"III": "I", "IV": "II"}})
    rows.loc[:1, "stage"] = "rare"
    features = {"stage": {"kind": "category", "codes": ["I", "II"], "other": True}}
    arms = [{"name": "private", "rounds": 2} | PRIVATE, {"name": "pooled"}]
    results = study(rows, {"features": features, "sex": None, "age": None}, arm=arms)
    assert list(results.coefficients.term) == ["intercept", "stage=II"] * 2
    shown, every = equations(Findings(Evidence(shareable_tables(results))))
    assert {row["arm"] for row in shown.rows} == {"private"} and not every.rows


def test_the_cohort_equals_pandas_and_is_shared_without_small_counts(hospitals, study):
    rows = hospitals([3, 57, 403])
    rows.loc[[5, 6, *range(100, 123)], "pressure"] = np.nan
    rows.loc[200:206, "died"], rows.loc[[9, 99], "age"] = np.nan, np.nan
    results, known = study(rows), rows.dropna(subset="died")

    def figures(tables):
        return tables.cohort.fillna({"site": ""}).set_index(["site", "kind", "variable", "level"])

    whole, shared = figures(results), figures(shareable_tables(results))
    counts = {
        ("", "patients", "", ""): (456, 460),
        ("", "excluded", "", ""): (7, 7),
        ("", "outcome", "died", "1"): (known.died.sum(), (known.died.sum() + 5) // 10 * 10),
        ("", "gaps", "pressure", ""): (25, 30),
        ("H00", "patients", "", ""): (3, np.nan),
        ("H01", "gaps", "pressure", ""): (2, np.nan),
        ("H02", "gaps", "pressure", ""): (23, 20),
    }
    for key, expected in counts.items():
        assert (whole["count"][key], shared["count"][key]) == pytest.approx(expected, nan_ok=True)
    moments = whole.loc[("", "number", "pressure", ""), ["mean", "std"]]
    assert tuple(moments) == pytest.approx((known.pressure.mean(), known.pressure.std()))
    files = {name: data.decode() for name, data in results.report().tables.items()}
    assert "H00" not in files["cohort_by_site.csv"] and "age" not in files["cohort_by_site.csv"]
    assert re.search(r"number,age,,[\d.]+,[\d.]+,,,,,\n", files["cohort.csv"])


def test_the_epsilon_of_all_runs_together_equals_dp_accountings(hospitals, study):
    settings = PRIVATE | {"epsilon_patient": [1, 2], "rounds": 5, "init": "xavier"}
    runs = records(study(hospitals([100] * 2), seed=[1, 2], **settings).runs)
    accountant = PLDAccountant()
    for run in runs:  # A replaced patient moves each sum by twice the clip.
        accountant.compose(GaussianDpEvent(run["sigma"] / 2), 5)
    assert together(runs) == pytest.approx((accountant.get_epsilon(1e-5), 1e-5), rel=1e-3)
    [sampled] = records(study(hospitals([100] * 2), **PRIVATE, sampling_rate=0.5, rounds=5).runs)
    assert together([*runs, sampled]) == pytest.approx((together(runs)[0] + 1, 2e-5), rel=2e-3)


def test_a_shared_guarantee_does_not_count_the_roster(hospitals, study):
    """Above 10,000 patients δ follows their number, and the labelled ones are shown."""

    def stated(patients):
        rows = hospitals([patients, 7000])
        results = study(rows.assign(died=rows.died.mask(rows.index < 2)), **PRIVATE, rounds=2)
        shared = shareable_tables(results)
        assert (
            shared.runs.delta[0] >= results.runs.delta[0] == 0.1 / results.runs.training_patients[0]
        )
        figures = shared.runs[["delta", "sigma", "epsilon", "epsilon_patient", "privacy_mu"]]
        return figures.to_dict(), list(shared.rounds.epsilon), results.model().privacy

    assert stated(7000) == stated(7005)


def test_an_export_carries_no_sites_share_that_counts_few(hospitals, study):
    rows = hospitals([100, 100])
    rows["sex"] = ["M"] * 3 + ["F"] * 97 + ["M"] * 20 + ["F"] * 80
    scalers = study(rows, preprocessing="site").model()._package.recipe.scalers
    assert scalers["H00"][1, 2] == 0.5 and scalers["H01"][1, 2] < 0.3
    assert scalers["H00"][1, 0] != 65


def test_a_moved_folder_reports_the_same_without_its_rows(hospitals, tmp_path, capsys):
    rows = hospitals([30] * 8 + [400])
    rows.to_csv(tmp_path / "rows.csv", index=False)
    schema = fedcvr_ray.draft_schema(
        rows, label="died", features=["age", "sex"], site_column="hospital"
    )
    data = {"sites": str(tmp_path / "rows.csv"), "site_column": "hospital", "schema": schema}
    asked = data | QUICK | {"seed": [1, 2, 3]}
    made = fedcvr_ray.sweep(asked, tmp_path / "here", wandb="disabled", cpus=1)
    (tmp_path / "rows.csv").unlink()
    moved = shutil.move(tmp_path / "here", tmp_path / "there")
    page = fedcvr_ray.load(moved).report().page
    assert page == (moved / "report.html").read_text("utf-8") and "Should a hospital join?" in page
    pd.testing.assert_frame_equal(pd.read_parquet(moved / "gains.parquet"), made.gains)
    assert made.gains.patients.sum() <= 3 * len(rows) and len(made.gains) <= 12

    (moved / "gains.parquet").write_bytes(b"damaged")
    damaged = fedcvr_ray.load(moved)
    assert damaged.gains.empty and len(damaged.cohort)
    assert "left empty until you run" in capsys.readouterr().err
