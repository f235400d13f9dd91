"""The plots that take a results table, and `report --figures`."""

import csv
import io
import re
import runpy
import shutil
import sys
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
import typer
from helpers import ROOT, run
from matplotlib.figure import Figure
from synthetic_runs import REAL_RUN, write_run
from typer.testing import CliRunner

import procgen_kit as pk
from procgen_kit.cli.report import report
from procgen_kit.errors import InputError
from procgen_kit.reports import paper
from procgen_kit.reports.score_tables import latex_text, score_tables
from procgen_kit.reports.style import COLORS

AWKWARD = r"=_$\undefined^$ 100% & [λ]<b>--#"
RETURNS = {"base": (5, 6), "new": (7, 10), "worse": (5, 5)}
"""Each method's last return on both games, for two seeds."""


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    root = tmp_path_factory.mktemp("results")
    for name, returns in RETURNS.items():
        for game in ("coinrun", "maze"):
            for seed, last in enumerate(returns):
                write_run(root, name, game, seed, [5, 8, 5, last], seconds=1000 + 1000 * seed)
    write_run(root, "new", "maze", 2, [99, {"stop_reason": "interrupted"}])
    return root


@pytest.fixture(scope="module")
def table(results):
    return pk.load_results(results)


@pytest.fixture
def ax():
    return Figure().add_subplot()


@pytest.fixture
def laid_out(monkeypatch):
    """Keep each figure that the command lays out, at one width, without rendering it."""
    figures = {}
    monkeypatch.setattr(paper, "WIDTHS", {"column": 3.25})

    def keep(figure, stem):
        figures[stem.removesuffix("-column")] = figure
        return {f"{stem}.pdf": stem.encode()}

    monkeypatch.setattr(paper, "_saved", keep)
    return figures


def command(*arguments):
    app = typer.Typer()
    app.command()(report)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_learning_curves_are_the_mean_over_finished_seeds_and_can_be_smoothed(table, ax):
    pk.plot_learning_curves(table, ax, game="maze")
    assert list(ax.lines[1].get_ydata()) == [5, 8, 5, 8.5]
    band = ax.collections[1].get_paths()[0].vertices
    assert band[:, 1].max() == pytest.approx(8.5 + np.std([7, 10], ddof=1))
    pk.plot_learning_curves(table, ax, game="maze", smoothing=200)
    assert list(ax.lines[4].get_ydata()) == pytest.approx([6.5, 6, 21.5 / 3, 6.75])
    with pytest.raises(InputError, match="name a game"):
        pk.plot_learning_curves(table, ax)


def test_aggregate_curves_are_normalised_and_end_with_the_shortest_run(table, ax):
    pk.plot_aggregate_curves(table, ax)
    assert list(ax.lines[1].get_ydata()) == pytest.approx([0, 0.6, 0, 0.7])
    pk.plot_aggregate_curves(table, ax, x="time_total_s")
    expected = [[2000, (0.6 + 0) / 2], [3000, (0 + 0.3) / 2], [4000, (0.4 + 0.6) / 2]]
    assert ax.lines[4].get_xydata() == pytest.approx(np.array(expected))


def test_the_iqm_plot_shows_the_estimate_and_its_interval(table, ax):
    pk.plot_aggregate_scores(table, ax)
    assert [label.get_text() for label in ax.get_yticklabels()] == list(RETURNS)
    assert [*ax.lines[2].get_xdata(), *ax.lines[3].get_xdata()] == pytest.approx([0.4, 1, 0.7])


def test_a_profile_is_the_fraction_of_runs_above_each_threshold(table, ax):
    thresholds, fractions = pk.plot_performance_profiles(table, ax).lines[1].get_data()
    assert list(fractions) == [np.mean(np.array([0.4, 1]) > each) for each in thresholds]


def test_the_probability_of_improvement_is_of_the_left_method_over_the_right(table, ax):
    pk.plot_probability_of_improvement(table, ax)
    left, right = ([t.get_text() for t in a.get_yticklabels()] for a in (ax, *ax.child_axes))
    marks = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "|"]
    assert list(zip(left, right, marks, strict=True)) == [
        ("new", "base", 1),
        ("worse", "base", 0.25),
        ("worse", "new", 0),
    ]


@pytest.mark.parametrize(
    "plot",
    [
        pk.plot_learning_curves,
        pk.plot_aggregate_curves,
        pk.plot_aggregate_scores,
        pk.plot_performance_profiles,
        pk.plot_probability_of_improvement,
    ],
)
def test_a_method_keeps_its_colour_and_its_name_stays_text(table, ax, plot):
    named = pk.label_methods(table, {"worse": "first", "base": "_b", "new": "$\\undefined$\x01"})
    plot(named[(named["method"] != "first") & (named["game"] == "maze")], ax)
    colors = [line.get_color() for line in ax.lines if line.get_color() in COLORS]
    is_paired = plot is pk.plot_probability_of_improvement
    assert colors == [COLORS[1]] * (not is_paired) + [COLORS[2]]
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(svg := io.BytesIO(), format="svg")
    assert {"_b", r"$\undefined$"} <= set(ElementTree.fromstring(svg.getvalue()).itertext())


def test_the_command_writes_every_figure_at_both_widths_and_the_tables(results, tmp_path):
    command(results, "--figures", tmp_path, "--method", f"new={AWKWARD}", "--method", "base")
    names = ["curves", "aggregate-steps", "aggregate-time", "iqm", "profiles", "improvement"]
    for name in names:
        for size, points in (("column", 234), ("page", 486)):
            pdf = (tmp_path / f"{name}-{size}.pdf").read_bytes()
            assert float(re.search(rb"/MediaBox \[ 0 0 (\S+)", pdf)[1]) == points
            assert b"/Type3" not in pdf
            svg = ElementTree.parse(tmp_path / f"{name}-{size}.svg").getroot()
            assert svg.get("width") == f"{points}pt"
    rows = list(csv.DictReader((tmp_path / "scores.csv").open()))
    assert [(row["method"], row["runs"], row["mean"]) for row in rows[:2]] == [
        (f"'{AWKWARD}", "2", "8.5"),
        ("base", "2", "5.5"),
    ]
    iqm = [
        r for r in csv.DictReader((tmp_path / "aggregates.csv").open()) if r["statistic"] == "IQM"
    ]
    assert [float(row["value"]) for row in iqm] == pytest.approx([0.7, 0.1])
    latex = (tmp_path / "scores.tex").read_text()
    assert r"{maze} & $\mathbf{8.50} \pm 2.12$ & $5.50 \pm 0.71$ \\" in latex
    assert r"Optimality gap & $\mathbf{0.300}" in latex


def test_names_stay_text_in_latex():
    assert latex_text(r"\input{a}_1 5% [λ]--") == (
        r"\textbackslash{}input\{a\}\_1 5\% {[}$\lambda$]-{}-"
    )


@pytest.mark.skipif(
    not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs TeX"
)
def test_the_latex_table_compiles(table, tmp_path):
    scores = pk.final_scores(pk.label_methods(table, {"new": AWKWARD, "base": "*a|b"}))
    (tmp_path / "scores.tex").write_bytes(score_tables(scores)["scores.tex"])
    document = r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{scores}"
    (tmp_path / "paper.tex").write_text(document + r"\end{document}")
    run(["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"], cwd=tmp_path)
    text = run(["pdftotext", "paper.pdf", "-"], cwd=tmp_path).stdout
    assert all(part in text for part in ("100%", "[λ]<b>--#", "a|b", "8.50"))


def test_the_flags_reach_the_figures(tmp_path, laid_out):
    for lr, seed, test in ((0.1, 0, 6), (0.1, 1, 6), (0.1, 2, 6), (0.1, 3, 10), (0.2, 0, 9)):
        lines = [
            {"episode_reward_mean": 7, "evaluation": {"episode_reward_mean": v}} for v in (5, test)
        ]
        write_run(tmp_path, "a", "maze", seed, lines, lr=lr)
    flags = ["--group-by", "config.lr", "--method", "lr=0.2=High", "--method", "lr=0.1"]
    flags += ["--metric", "evaluation/episode_reward_mean", "--smoothing", 200]
    command(tmp_path, "--figures", tmp_path, *flags, "--statistic", "iqm", "--score", "training")
    assert [text.get_text() for text in laid_out["curves"].legends[0].texts] == ["High", "lr=0.1"]
    assert list(laid_out["curves"].axes[0].lines[0].get_ydata()) == [7, 7]
    assert list(laid_out["aggregate-steps"].axes[0].lines[1].get_ydata()) == pytest.approx(
        [0.1] * 2
    )
    assert list(laid_out["iqm"].axes[0].lines[0].get_xdata()) == [0.4]


def test_figures_that_need_what_the_runs_lack_are_named_and_removed(results, tmp_path, laid_out):
    command(results, "--figures", tmp_path)
    said = command(REAL_RUN, "--figures", tmp_path)
    assert "No iqm figure: no run has a normalised return" in said
    files = {"curves-column.pdf", "scores.csv", "scores.tex"}
    assert {file.name for file in tmp_path.glob("[!.]*")} == files
    (tmp_path / "scores.tex").write_text("edited")
    with pytest.raises(InputError, match=r"--figures: .*would replace .*scores\.tex"):
        command(REAL_RUN, "--figures", tmp_path)
    assert (tmp_path / "scores.tex").read_text() == "edited"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "give --out"),
        ("--out r.html --smoothing 0", "--smoothing applies only to --figures"),
        ("--figures f --method nwe", "no method 'nwe'.*new"),
        ("--figures f --method new --method new=Ours", "given twice"),
        ("--figures f --group-by lr", "Did you mean 'config.lr'"),
        ("--figures f --smoothing -1", "smoothing should be"),
        ("--figures f --metric episode_reward_men", "Did you mean 'episode_reward_mean'"),
        ("--figures f --score grade", "not every run has a grade"),
    ],
)
def test_bad_flags_are_named(results, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        command(results, *flags.split())
    assert not list(tmp_path.glob("f/*"))


def test_the_example_runs(results, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(results), str(tmp_path / "figure.pdf")])
    runpy.run_path(str(ROOT / "examples/figures_from_results.py"))
    assert re.search(r"maze +5.5 +8.5 +5.0", capsys.readouterr().out)
    assert (tmp_path / "figure.pdf").read_bytes().startswith(b"%PDF")
