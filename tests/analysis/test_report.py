import argparse
import csv
import os
import shutil
import subprocess
import threading
from functools import partial
from html.parser import HTMLParser
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedcvr_ray.analysis.evidence.combining import combined
from fedcvr_ray.analysis.evidence.comparisons import comparisons
from fedcvr_ray.analysis.report import write_report
from fedcvr_ray.analysis.statistics import summary
from fedcvr_ray.cli import report as command
from fedcvr_ray.errors import InputError

SWEEPS = {
    "strategy": ["fedavg", "fedprox", "mine.py:Mine", "site-only"],
    "sigma": [0, 0.01, 5],
    "clients": [5, 1_000_000],
    "mu": [0, 0.1],
    "clip": ["1.0", "adaptive"],
    "clip_without_noise": [False, True],
    "holdout": ["va", "cleveland"],
    "rounds": [1, 4],
    "rows_per_client": [None, 8],
}


class Page(HTMLParser):
    """The page's tags, and its tables as rows of text."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.tables, self.row = set(), [], {}, None
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("href", "src")]
        if tag == "table":
            self.rows = self.tables[dict(attributes)["id"].removeprefix("table-")] = []
        elif tag == "tr":
            self.row = []
            self.rows.append(self.row)
        elif tag in ("td", "th"):
            self.row.append("")

    def handle_endtag(self, tag):
        if tag == "tr":
            self.row = None

    def handle_data(self, data):
        if self.row:
            self.row[-1] += data

    def table(self, name):
        header, *rows = self.tables[name]
        return pd.DataFrame(rows, columns=header)


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not installed")


def numbers(texts):
    return [float(text.replace("−", "-")) for text in texts]


@pytest.fixture(scope="module")
def report(shaped, tmp_path_factory):
    made = {}

    def page(shape):
        if shape not in made:
            made[shape] = write_report([shaped(shape)], tmp_path_factory.mktemp("report"))
        return made[shape]

    return page


def test_every_link_is_a_file_and_every_file_is_linked(report, shape):
    path = report(shape)
    linked = {link for link in Page(path).links if not link.startswith(("#", "data:"))}
    assert linked == {file.relative_to(path.parent).as_posix() for file in path.parent.glob("*/*")}
    assert not {"nan", "None", "inf"} & {
        text for rows in Page(path).tables.values() for row in rows for text in row
    }


def test_the_numbers_on_the_page_equal_the_tables(report, shaped):
    tables, path = shaped("default"), report("default")
    page = Page(path)
    by_cell = tables.runs.groupby("cell")
    shown = page.table("performance")
    assert list(shown["F1"]) == [f"{f1.mean():.3f} ± {f1.std():.3f}" for _, f1 in by_cell.f1]
    stored = pd.read_csv(path.parent / "tables/performance.csv")
    pd.testing.assert_frame_equal(stored.drop(columns="arm"), summary(tables).drop(columns="arm"))
    assert numbers(page.table("significance")["A − B"]) == pytest.approx(
        list(comparisons(tables).difference), abs=5e-4
    )
    sites = tables.sites.merge(tables.runs[["run_id", "cell"]]).groupby(
        ["cell", "site"], sort=False
    )
    assert numbers(page.table("sites")["AUC"]) == pytest.approx(list(sites.auc.mean()), abs=5e-4)
    assert numbers(page.table("sites")["Positives"]) == list(sites.positives.first())
    assert (
        f"{by_cell.auc.mean()[0]:.3f} $\\pm$"
        in (path.parent / "tables/performance.tex").read_text()
    )


def test_named_arms_yield_the_five_tables_of_a_paper(report):
    five = {"performance", "sites", "ablation", "significance", "sensitivity"}
    assert five | {"held_out_sites"} <= Page(report("named arms")).tables.keys()


def test_sections_with_nothing_to_show_are_left_out(report):
    assert (
        not {"best", "significance", "unfinished", "search"} & Page(report("one run")).tables.keys()
    )


def test_diverged_runs_are_listed_and_their_means_marked(report):
    page = Page(report("awkward"))
    assert list(page.table("unfinished").Round) == ["3"] * 4
    assert list(page.table("performance").Runs) == ["3", "2 of 3", "0 of 3"]


def test_a_mean_that_lacks_runs_says_how_many_it_has(made_up, tmp_path):
    tables = made_up(rounds=2, report_metric="precision")
    tables.runs["precision"] = [0.25, None, None]
    tables.sites.loc[tables.sites.run_id != tables.runs.run_id[0], "precision"] = None
    path = write_report([tables], tmp_path)
    assert Page(path).table("performance").Precision[0] == "0.250 (1 of 3)"
    assert Page(path).table("sites").Precision.str.endswith(" (1 of 3)").all()
    assert pd.read_csv(tmp_path / "tables/performance.csv").precision_runs[0] == 1
    assert "Precision is undefined in 2 of 3 finished runs" in path.read_text("utf-8")


def test_names_stay_text_in_html_and_csv(report, awkward_names):
    path = report("awkward")
    page = Page(path)
    assert not {"b", "i", "script"} & page.tags
    assert [
        name.removesuffix(" †") for name in page.table("performance").Configuration
    ] == awkward_names
    for file in path.parent.glob("tables/*.csv"):
        rows = csv.reader(file.read_text("utf-8").splitlines())
        assert not [text for row in rows for text in row if text.startswith("=")]
    assert "'=1+1" in (path.parent / "tables/performance.csv").read_text("utf-8")


@needs("pdftotext")
def test_names_stay_text_in_figures_whose_fonts_are_truetype(report, awkward_names):
    pdf = report("awkward").parent / "figures/overview.pdf"
    assert awkward_names[0] in subprocess.check_output(["pdftotext", pdf, "-"], encoding="utf-8")
    assert b"/Type3" not in pdf.read_bytes()


@needs("pdflatex")
def test_the_latex_compiles(report, tmp_path):
    files = [
        *report("awkward").parent.glob("tables/*.tex"),
        *report("default").parent.glob("tables/s*.tex"),
    ]
    body = "\n\\clearpage\n".join(file.read_text("utf-8") for file in files)
    preamble = r"\documentclass{article}\usepackage{booktabs,graphicx,longtable}\begin{document}"
    (tmp_path / "all.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}", "utf-8")
    latex = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all.tex"]
    done = subprocess.run(latex, cwd=tmp_path, capture_output=True, timeout=120)
    assert done.returncode == 0, done.stdout[-1000:]
    assert r"\textless{}b\textgreater{}50\% \& \$x\_1\$" in body


def test_no_path_of_the_machine_reaches_a_report(made_up, tmp_path):
    tables = made_up({"mine": {"diverge": (42,)}}, rounds=5)
    tables.runs.loc[0, ["status", "error"]] = "failed", f"{tmp_path / 'mine.py'}, line 3: KeyError"
    path = write_report([tables], tmp_path)
    assert Page(path).table("unfinished").Error[0] == "mine.py, line 3: KeyError"
    for file in [path, *tmp_path.glob("*/*")]:
        assert tmp_path.name.encode() not in file.read_bytes()


def test_a_study_whose_runs_all_diverged_still_has_a_report(made_up, tmp_path):
    path = write_report([made_up(strategy=["fedavg", "fedcvr"], diverge=(42, 43, 44))], tmp_path)
    assert "6 diverged" in path.read_text("utf-8")


@settings(derandomize=True, deadline=None, max_examples=15)
@given(
    st.dictionaries(st.sampled_from(list(SWEEPS)), st.booleans(), max_size=3),
    st.sampled_from([{}, {"diverge": (42,)}, {"sigma": 2}, {"strategy": "pooled"}, {"rounds": 1}]),
)
def test_any_mix_of_sweeps_and_arms_has_a_report(made_up, tmp_path_factory, swept, other_arm):
    shared = {name: SWEEPS[name] for name, everywhere in swept.items() if everywhere}
    own = {name: SWEEPS[name] for name in swept}
    tables = made_up({"a": own, "b": other_arm}, **{"seed": [42, 43], "rounds": 3} | shared)
    page = Page(write_report([tables], tmp_path_factory.mktemp("mix")))
    assert len(page.table("performance")) == len(tables.cells)


def test_stale_files_go_and_other_files_stay(report, shaped, tmp_path):
    folder = shutil.copytree(report("default").parent, tmp_path / "study")
    (folder / "figures/mine.png").write_text("mine")
    (folder / "notes.csv").write_text("mine")
    with (folder / ".report-files").open("a") as manifest:
        manifest.write("\ntables/../notes.csv")
    write_report([shaped("one run")], folder)
    assert not (folder / "figures/heat_map.pdf").exists()
    assert (folder / "figures/mine.png").exists()
    assert (folder / "notes.csv").exists()


def test_several_studies_are_compared_and_never_averaged(made_up, tmp_path):
    swept = made_up(name="a", clients=[5, 50], seed=[1, 2, 3, 4, 5], rounds=5)
    single = made_up(name="b", clients=50, gain=0.1, seed=[1, 2, 3, 4, 5], rounds=5)
    page = Page(write_report([swept, single, swept], tmp_path))
    assert list(page.table("performance").Configuration) == ["a 1", "a 1", "b", "a 3", "a 3"]
    assert set(page.table("performance").Runs) == {"5"}
    [test] = comparisons(combined([swept, single])).itertuples()
    assert (test.setting, test.better) == ("50 clients", "b")


def test_the_command_refuses_a_folder_that_holds_no_study(tmp_path):
    with pytest.raises(InputError):
        command.main(argparse.Namespace(folders=[tmp_path]))
    assert not list(tmp_path.iterdir())


@needs("chromium")
def test_a_browser_shows_every_figure_and_makes_no_request(report, tmp_path):
    path = report("default")
    shutil.copy(path, tmp_path)
    # The frame counts what the page fetched from any host. A blocked request would be logged.
    (tmp_path / "frame.html").write_text(
        """<link rel="icon" href="data:,"><iframe src="report.html" onload="
        document.title = [this.contentWindow.performance.getEntriesByType('resource').length,
        [...this.contentDocument.images].filter(image => image.naturalWidth).length]"></iframe>"""
    )
    requested = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *args):
            requested.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        flags = [
            "--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync",
            "--disable-background-networking", "--disable-component-update", "--dump-dom",
            "--enable-logging=stderr", f"--user-data-dir={tmp_path / 'profile'}",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ]  # fmt: skip
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        address = f"http://127.0.0.1:{server.server_port}/frame.html"
        done = subprocess.run(
            ["chromium", *flags, address], capture_output=True, text=True, timeout=120
        )
        server.shutdown()
    assert f"<title>0,{len(list(path.parent.glob('figures/*.png')))}</title>" in done.stdout
    assert requested == ["/frame.html", "/report.html"]
    assert "Content Security Policy" not in done.stderr
