import csv
import fcntl
import json
import os
import shutil

import numpy as np
import pytest
import scipy.stats
from helpers import DATA, kit, make_trial, run, write

from procgen_kit.reports import statistics
from procgen_kit.reports.comparison import Comparison
from procgen_kit.reports.plots import band
from procgen_kit.reports.runs import TRAINING, find_runs
from procgen_kit.runs.folder import RunFolder

HOSTILE = "=<img src=x onerror=document.title=1337>$_^$"


def fake_run(root, name, game, seed, returns, reason="timesteps_total", test=None, **config):
    trial = make_trial("procgen_env_wrapper", env_config={"env_name": game}, **config)
    folder = RunFolder.create(root / name, trial, seed)
    folder.describe(trial, trial, {})
    rows = [
        {"timesteps_total": 100 * at, "episode_reward_mean": value, "stop_reason": None}
        | {"timesteps_this_iter": 100, "time_this_iter_s": 2}
        for at, value in enumerate(returns, 1)
    ]
    rows[-1] |= {"stop_reason": reason, "evaluation": {"episode_reward_mean": test}}
    write(folder.path / "result.json", "".join(json.dumps(row) + "\n" for row in rows))
    return folder.path


def test_the_aggregates_match_a_hand_calculation():
    scores = [np.array([0.0, 0.2, 0.4, 2.0]), np.array([0.1, 0.5, 0.6, 0.8])]
    assert statistics.mean(scores) == pytest.approx(4.6 / 8)
    assert statistics.interquartile_mean(scores) == pytest.approx((0.2 + 0.4 + 0.5 + 0.6) / 4)
    assert statistics.optimality_gap(scores) == pytest.approx(1 - 3.6 / 8)
    # Game 1: 2 beats 1, ties 2 and loses to 3. Game 2: all wins.
    first, second = [np.array([2]), np.array([5, 6])], [np.array([1, 2, 3]), np.array([0])]
    assert statistics.probability_of_improvement(first, second) == pytest.approx(0.75)
    assert statistics.mean(first) == pytest.approx((2 + 5.5) / 2)  # Not the mean of the 3 runs.


@pytest.mark.parametrize(("games", "runs"), [(1, 1), (3, 2), (5, 3), (16, 5)])
def test_iqm_and_improvement_match_scipy(games, runs):
    a, b = np.random.default_rng(games).integers(0, 9, (2, games, runs)) / 8
    assert statistics.interquartile_mean(list(a)) == pytest.approx(
        scipy.stats.trim_mean(a, 0.25, axis=None)
    )
    wins = scipy.stats.mannwhitneyu(a, b, axis=1).statistic.mean() / runs**2
    assert statistics.probability_of_improvement(list(a), list(b)) == pytest.approx(wins)


def test_the_bootstrap_is_stratified():
    assert statistics.estimate(statistics.mean, [[0, 0, 0], [1, 1, 1]]) == (0.5, 0.5, 0.5)
    assert statistics.estimate(statistics.mean, [[0], [1]]) == (0.5, None, None)
    scores = np.random.default_rng(0).normal(size=(4, 100)) + 10 * np.arange(4)[:, None]
    _, low, high = statistics.estimate(statistics.mean, list(scores))
    assert high - low == pytest.approx(2 * 1.96 / 20, rel=0.1)


def test_runs_are_gathered_by_their_settings_and_only_finished_ones_count(tmp_path):
    for lr, seed, last in ((0.1, 0, 6), (0.1, 1, 8), (0.2, 0, 0), (0.2, 0, 10)):
        fake_run(tmp_path, "a", "coinrun", seed, [None, 5, last], lr=lr)
    fake_run(tmp_path, "a", "coinrun", 2, [5, 99], reason=None, lr=0.1)
    comparison = Comparison(find_runs([tmp_path, tmp_path / "a"]))
    best, other = comparison.experiments
    assert (best.title, best.aggregates["Normalised mean"]) == ("a lr=0.2", (1, None, None))
    assert other.aggregates["Normalised mean"] == pytest.approx((0.4, 0.2, 0.6))
    assert comparison.differing_settings() == {"config.lr": ["0.2", "0.1"]}
    assert comparison.improvements()[0][3].value == 1
    steps, middle, spread = band(other.counted["coinrun"], TRAINING)
    assert (list(steps), list(middle), list(spread)) == ([200, 300], [5, 7], [0, 2**0.5])


def test_all_runs_are_scored_on_one_basis(tmp_path):
    fake_run(tmp_path, "a", "coinrun", 0, [10], test=6)
    assert Comparison(find_runs([tmp_path])).experiments[0].aggregates["IQM"].value == 0.2
    fake_run(tmp_path, "b", "coinrun", 0, [9])
    assert Comparison(find_runs([tmp_path])).experiments[0].aggregates["IQM"].value == 1


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    shutil.copytree(DATA / "format_1", root / "old")
    for seed in (0, 1):
        fake_run(root, HOSTILE, "coinrun", seed, [5, 6 + seed], test=5)
    write(fake_run(root, "b", "maze", 0, [5], None) / "error.txt", "<script>alert(1)</script>")
    fake_run(root, "b", "maze", 1, [5], "interrupted")
    with (fake_run(root, "b", "maze", 2, [5]) / "result.json").open("a") as stream:
        stream.write('{"timesteps_to')
    write(fake_run(root, "b", "maze", 3, [5]) / "run.json", "{")
    held = os.open(fake_run(root, "b", "maze", 4, [5], None), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    kit("report", root, "--out", root / "pages/report.html")
    os.close(held)
    return root / "pages"


def test_each_run_is_shown_as_it_is(report):
    rows = list(csv.DictReader((report / "report-runs.csv").open()))
    statuses = sorted(row["status"] for row in rows if row["experiment"] == "b")
    assert statuses == ["failed", "half-written", "half-written", "interrupted", "live"]
    first = next(csv.DictReader((report / "report.csv").open()))
    assert (first["experiment"], float(first["mean"])) == (f"'{HOSTILE}", pytest.approx(0.3))
    assert len(list(report.glob("report-*.png"))) == 3


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser_a_name_stays_text_and_everything_loads(report, tmp_path):
    """The page's own policy forbids scripts. It is taken out, so that only escaping is tested."""
    probe = """<script>onload = () => { document.title = JSON.stringify({
        title: document.title, cell: document.querySelector("td").textContent.length,
        scripts: document.scripts.length,
        images: [...document.images].map(image => image.naturalWidth > 0),
        videos: [...document.querySelectorAll("video")].map(video => video.videoWidth > 0),
        fetched: performance.getEntriesByType("resource").length}) }</script>"""
    lines = (report / "report.html").read_text().splitlines()
    page = write(tmp_path / "a.html", "\n".join(x for x in lines if "Security" not in x) + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = run(["chromium", *flags.split(), *offline, page.as_uri()]).stdout
    assert json.loads(dom.partition("<title>")[2].partition("</title>")[0]) == {
        "title": "procgen-kit report",
        "cell": len(HOSTILE),
        "scripts": 1,
        "images": [True] * 3,
        "videos": [True],
        "fetched": 0,
    }
