"""What the report holds, section by section."""

from dataclasses import dataclass, field

from fedcvr_ray.analysis.charts import detail_charts, round_charts
from fedcvr_ray.analysis.charts.chart import Chart
from fedcvr_ray.analysis.charts.sweep_charts import sweep_charts
from fedcvr_ray.analysis.evidence.cells import distinct
from fedcvr_ray.analysis.evidence.comparisons import comparison_rows
from fedcvr_ray.analysis.evidence.standings import standings
from fedcvr_ray.analysis.evidence.study import Evidence
from fedcvr_ray.analysis.prose.answer import answer_paragraphs
from fedcvr_ray.analysis.prose.board import Answer, plain_answers
from fedcvr_ray.analysis.prose.guarantees import privacy_paragraphs
from fedcvr_ray.analysis.prose.methods import methods_paragraphs
from fedcvr_ray.analysis.tables import detail_tables, result_tables
from fedcvr_ray.analysis.tables.table_files import ReportTable
from fedcvr_ray.results.disclosure import RULE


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
    found = [
        Section("Answer", answers=plain_answers(evidence, settings), folded=False),
        Section(
            "The answer in detail",
            answer_paragraphs(evidence, settings, tests),
            tables=[result_tables.best(evidence, settings)],
        ),
        Section("Runs that did not finish", tables=[detail_tables.unfinished(evidence)]),
        Section(
            "Performance",
            charts=sweep_charts(evidence),
            tables=[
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
                *detail_charts.importance(evidence, focus.ranked[0]),
            ],
            tables=[*detail_tables.sites(evidence), detail_tables.subgroups(evidence)],
            files_only=[detail_tables.calibration(evidence), detail_tables.importance(evidence)],
        ),
        Section(
            "Clients and cost",
            charts=[*detail_charts.partition(divisions), *detail_charts.cost(evidence)],
            tables=[detail_tables.partition(divisions), detail_tables.cost(evidence)],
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
