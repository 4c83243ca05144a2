"""What the report holds, section by section."""

from dataclasses import dataclass, field
from itertools import compress

from fedcvr_ray.analysis.charts import board_charts, detail_charts, round_charts
from fedcvr_ray.analysis.charts.chart import Chart
from fedcvr_ray.analysis.charts.outcome_charts import outcome_charts
from fedcvr_ray.analysis.charts.sweep_charts import error_by_attackers, sweep_charts
from fedcvr_ray.analysis.evidence.cells import distinct
from fedcvr_ray.analysis.evidence.comparisons import comparison_rows
from fedcvr_ray.analysis.evidence.findings import Findings
from fedcvr_ray.analysis.evidence.outcomes import outcomes
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.answer import answer_paragraphs
from fedcvr_ray.analysis.prose.board import Answer, plain_answers
from fedcvr_ray.analysis.prose.guarantees import privacy_paragraphs
from fedcvr_ray.analysis.prose.methods import methods_paragraphs
from fedcvr_ray.analysis.tables import (
    board_tables,
    detail_tables,
    method_tables,
    paper_tables,
    result_tables,
)
from fedcvr_ray.analysis.tables.outcome_tables import outcome_table
from fedcvr_ray.analysis.tables.table_files import ReportTable
from fedcvr_ray.measures import MANY_SITES
from fedcvr_ray.results.disclosure import RULE

FIGURES_IN_THE_ANSWER = 4


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: list[str] = field(default_factory=list)
    charts: list[Chart] = field(default_factory=list)
    tables: list[ReportTable] = field(default_factory=list)
    files_only: list[ReportTable] = field(default_factory=list)
    """Tables that are too long to read on a page."""
    answers: list[Answer] = field(default_factory=list)
    folded: bool = True


def sections(evidence: Evidence) -> list[Section]:
    """The sections that have something to show."""
    settings, tests = standings(evidence), comparison_rows(evidence)
    summaries = result_tables.summaries(evidence)
    divisions = detail_charts.divisions(evidence)
    # Figures of single models show the first of the settings where the most can be compared.
    focus = max(settings, key=lambda standing: sum(bool(cell.ok) for cell in standing.ranked))
    findings, sweeps = Findings(evidence), sweep_charts(evidence)
    each_outcome = outcomes(evidence)
    opening = [
        *board_charts.gain(findings),
        *board_charts.how_many(findings),
        *board_charts.usable(findings),
        *(chart for outcome in each_outcome for chart in outcome_charts(outcome)),
        *board_charts.forest(findings),
    ]
    if sweeps and len(opening) < FIGURES_IN_THE_ANSWER:
        opening.append(sweeps.pop(0))
    equation, equations = paper_tables.equations(findings)
    sites, sites_files = _by_site(detail_tables.sites(evidence))
    site_gains, site_gains_files = _by_site([board_tables.site_gains(findings)])
    clients, clients_files = _by_site([detail_tables.partition(divisions)])
    cohort, cohort_files = _by_site([paper_tables.cohort_by_site(findings)])
    found = [
        Section("Answer", charts=opening, answers=plain_answers(findings, settings), folded=False),
        Section(
            "The answer in detail",
            answer_paragraphs(evidence, settings, tests),
            tables=[result_tables.best(evidence, settings)],
        ),
        Section("Runs that did not finish", tables=[detail_tables.unfinished(evidence)]),
        Section(
            "The gain from joining",
            charts=list(board_charts.gain_by_site(findings)),
            tables=[board_tables.gains(findings), *site_gains],
            files_only=site_gains_files,
        ),
        Section("How many hospitals and patients", tables=[board_tables.how_many(findings)]),
        Section("Held-out sites", tables=[board_tables.travel(findings)]),
        Section(
            "The cohort",
            paper_tables.site_sizes(findings),
            tables=[paper_tables.cohort(findings), *cohort],
            files_only=cohort_files,
        ),
        Section("The equation", tables=[equation], files_only=[equations]),
        Section(
            "Performance",
            charts=[*error_by_attackers(evidence), *sweeps],
            tables=[
                method_tables.methods(evidence, settings),
                result_tables.performance(evidence, summaries),
                result_tables.sensitivity(evidence, summaries),
                result_tables.significance(tests),
            ],
        ),
        Section(
            "Training",
            charts=[*round_charts.convergence(evidence), *round_charts.signal_to_noise(evidence)],
            tables=[
                result_tables.ablation(evidence, summaries),
                detail_tables.signal_to_noise(evidence),
                detail_tables.search(evidence),
            ],
        ),
        Section(
            "Final models",
            charts=[
                *detail_charts.curves(evidence, focus),
                *board_charts.by_site(findings),
                *detail_charts.importance(evidence, focus.ranked[0]),
            ],
            tables=[
                *sites,
                *(board_tables.site_spread(evidence, table) for table in sites_files),
                detail_tables.subgroups(evidence),
            ],
            files_only=[
                *sites_files,
                detail_tables.calibration(evidence),
                *map(outcome_table, each_outcome),
                board_tables.net_benefit(evidence),
                detail_tables.importance(evidence),
            ],
        ),
        Section(
            "Clients and cost",
            charts=[*detail_charts.partition(divisions), *detail_charts.cost(evidence)],
            tables=[method_tables.client_spread(evidence), *clients, detail_tables.cost(evidence)],
            files_only=clients_files,
        ),
        Section("Privacy", privacy_paragraphs(evidence) + [RULE] * (not evidence.info.public_data)),
        Section("Methods", methods_paragraphs(evidence)),
        Section("Data", distinct(evidence.info.credits)),
    ]
    for section in found:
        for tables in (section.tables, section.files_only):
            tables[:] = [table for table in tables if table.rows]
    return [
        section
        for section in found
        if section.answers or section.paragraphs or section.charts or section.tables
    ]


def _by_site(tables: list[ReportTable]) -> tuple[list[ReportTable], list[ReportTable]]:
    """Those that list few enough sites for the page, and the others."""
    few = [len({row["site"] for row in table.rows}) <= MANY_SITES for table in tables]
    return list(compress(tables, few)), [t for t, fits in zip(tables, few, strict=True) if not fits]
