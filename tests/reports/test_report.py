import csv
import fcntl
import hashlib
import json
import os
import shutil
import sys
from unittest import mock

import numpy as np
import pytest
import scipy.stats
from helpers import DATA, ROOT, make_trial, run, write

from procgen_kit.cli import output
from procgen_kit.cli.report import report as report_command
from procgen_kit.errors import InputError
from procgen_kit.evaluation import clips
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.reports import page, statistics
from procgen_kit.reports.comparison import Comparison
from procgen_kit.reports.metrics import TRAINING
from procgen_kit.reports.page_plots import band
from procgen_kit.reports.runs import find_runs
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.source_digests import source_digests

HOSTILE = "=<img src=x onerror=document.title=1337>$_^$"


def write_report(folders, out, with_clips):
    report_command(folders, out, no_clips=not with_clips)


def launch(folder, trial):
    folder.describe(trial, trial, {"source_digests": source_digests(trial)})


def write_run(parent, trial, seed, returns, reason="timesteps_total", test=None, faults=0):
    """Write a run folder with one result for each return, 100 steps apart."""
    folder = RunFolder.create(parent, trial, seed)
    launch(folder, trial)
    rows = [
        {"timesteps_total": 100 * at, "episode_reward_mean": value, "stop_reason": None}
        | {"timesteps_this_iter": 100, "time_this_iter_s": 2}
        | {"fault_tolerance": {"num_env_faults": faults * at // len(returns)}}
        for at, value in enumerate(returns, 1)
    ]
    rows[-1] |= {"stop_reason": reason, "evaluation": {"episode_reward_mean": test}}
    write(folder.path / "result.json", "".join(json.dumps(row) + "\n" for row in rows))
    return folder.path


def fake_run(
    root, name, game, seed, returns, reason="timesteps_total", test=None, faults=0, **keys
):
    trial = make_trial("procgen_env_wrapper", env_config={"env_name": game}, **keys)
    return write_run(root / name, trial, seed, returns, reason, test, faults)


def compare(root):
    return Comparison(find_runs([root]))


def seeds_by_experiment(root):
    return sorted(sorted(run.seed for run in each.runs) for each in compare(root).experiments)


def rankings(root):
    return [(r[0].budget, [each.title for each in r]) for r in compare(root).rankings]


@pytest.fixture
def quick_plots(monkeypatch):
    """Drawing takes seconds, so each plot's bytes are only the number of runs."""
    drawn = {"curves": True, "train-test": True, "aggregates": True}
    monkeypatch.setattr(
        page,
        "plots",
        lambda c: {
            name: f"{name} {len(c.runs)}".encode() if on else None for name, on in drawn.items()
        },
    )
    return drawn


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


PLUGINS = {
    "envs/paid.py": """
        import gymnasium
        from envs.rates import PAY
        from procgen_kit.api import register_env

        @register_env("paid")
        def paid(options):
            return gymnasium.wrappers.TransformReward(gymnasium.make("CartPole-v1"), PAY.__mul__)
        """,
    "envs/rates.py": "PAY = 1.0\n",
    "envs/unused.py": "",
    "models/mine.py": """
        from procgen_kit.api import register_model
        from . import blocks

        register_model("mine")(lambda space, options: blocks.torch.nn.Identity())
        """,
    "models/blocks.py": "import torch\n",
    "algorithms/registry.py": """
        def mine():
            from algorithms.mine import Mine
            return Mine

        def other():
            import algorithms.other

        CUSTOM_ALGORITHMS = {"Mine": mine, "Other": other}
        """,
    "algorithms/mine.py": """
        import my_losses
        from algorithms.policy_gradient.ppo import PPO

        class Mine(PPO):
            pass
        """,
    "algorithms/other.py": "",
    "my_losses.py": "",
}


@pytest.mark.parametrize(
    ("file", "addition", "differs_in"),
    [
        ("envs/paid.py", "PAY = 100.0", "env_code"),
        ("envs/rates.py", "PAY = 100.0", "env_code"),
        ("models/blocks.py", "WIDTH = 2", "model_code"),
        ("algorithms/mine.py", "Mine.loss = None", "algorithm_code"),
        ("my_losses.py", "SCALE = 2", "algorithm_code"),
        ("envs/paid.py", '# A comment.\n"""A docstring."""', None),
        ("envs/unused.py", "PAY = 100.0", None),
        ("algorithms/other.py", "SCALE = 2", None),
    ],
)
def test_runs_are_seeds_of_one_experiment_only_if_their_code_is_the_same(
    workspace, tmp_path, file, addition, differs_in
):
    for name, text in PLUGINS.items():
        write(workspace / name, text)
    trial = make_trial("paid", "Mine", model={"custom_model": "mine"})
    write_run(tmp_path / "a", trial, 1, [27])
    write(workspace / file, (workspace / file).read_text() + "\n" + addition)
    write_run(tmp_path / "a", trial, 2, [2267])
    comparison = compare(tmp_path)
    assert list(comparison.differing_settings()) == [differs_in] * bool(differs_in)
    assert len({each.title for each in comparison.experiments}) == 1 + bool(differs_in)


def test_the_code_of_a_gymnasium_env_counts_and_so_does_an_edit_before_a_resume(
    workspace, tmp_path
):
    registration = "import gymnasium\ngymnasium.register('Paid-v0', lambda: None)\n"
    with mock.patch.dict("gymnasium.registry"):
        write(workspace / "envs/gym_style.py", registration)
        trial = make_trial("envs.gym_style:Paid-v0")
        resumed, same, _ = (write_run(tmp_path / "a", trial, seed, [1]) for seed in range(3))
        launch(RunFolder.open(same), trial)
        write(workspace / "envs/gym_style.py", registration + "PAY = 100")
        launch(RunFolder.open(resumed), trial)
        write_run(tmp_path / "a", trial, 3, [1])
    assert seeds_by_experiment(tmp_path) == [[0], [1, 2], [3]]


def test_one_experiment_may_span_envs_with_their_own_code(tmp_path):
    for seed, env in enumerate(("CartPole-v1", "procgen_env_wrapper", "bit_flip")):
        write_run(tmp_path / "a", make_trial(env), seed, [1])
    for file in tmp_path.rglob("run.json"):  # Only the code is to differ, not the envs' options.
        record = json.loads(file.read_text())
        record["requested"]["config"]["env_config"] = {}
        file.write_text(json.dumps(record))
    assert seeds_by_experiment(tmp_path) == [[0, 1, 2]]


def test_runs_of_release_1_are_told_apart_by_their_commit(tmp_path):
    (stored,) = (DATA / "format_1/format-1").iterdir()
    for seed, commit in enumerate(("a" * 40, "a" * 40, "b" * 40)):
        record = json.loads((stored / "run.json").read_text()) | {"seed": seed}
        record["launches"][0]["commit"] = commit
        copy = shutil.copytree(stored, tmp_path / "old" / str(seed))
        write(copy / "run.json", json.dumps(record))
    titles = {each.title: len(each.runs) for each in compare(tmp_path).experiments}
    assert titles == {"old commit=aaaaaaaa": 2, "old commit=bbbbbbbb": 1}


def test_scores_after_different_step_counts_are_not_ranked_together(tmp_path, quick_plots):
    fake_run(tmp_path, "slow", "coinrun", 0, [5, 6, 7, 10])
    fake_run(tmp_path, "quick", "coinrun", 0, [6, 8])
    fake_run(tmp_path, "poor", "coinrun", 0, [5, 5])
    fake_run(tmp_path, "elsewhere", "maze", 0, [9])
    assert rankings(tmp_path) == [
        ("400 steps", ["slow"]),
        ("200 steps", ["quick", "poor"]),
        ("100 steps", ["elsewhere"]),
    ]
    pairs = {p[:2]: (p.probability.value, p.compared_at) for p in compare(tmp_path).improvements()}
    assert pairs == {
        ("slow", "quick"): (0, "200 steps, by training return"),  # 6 against 8, not 10 against 8.
        ("slow", "poor"): (1, "200 steps, by training return"),
        ("quick", "poor"): (1, "200 steps"),
    }
    write_report([tmp_path], tmp_path / "r.html", False)
    assert "<h3>After 400 steps on coinrun</h3>" in (tmp_path / "r.html").read_text()
    rows = csv.DictReader((tmp_path / "r.csv").open())
    assert [row["ranking"] + row["rank"] for row in rows] == ["11", "21", "22", "31"]


def test_scores_on_different_games_are_not_ranked_together(tmp_path):
    for name, game in (("a", "coinrun"), ("b", "coinrun"), ("b", "maze")):
        fake_run(tmp_path, name, game, 0, [6])
    assert rankings(tmp_path) == [("100 steps", ["a"]), ("100 steps", ["b"])]


def test_runs_with_the_same_time_limit_are_compared_at_its_end(tmp_path):
    for name, returns in (("fast", [5, 6, 9]), ("slow", [7])):
        fake_run(tmp_path, name, "coinrun", 0, returns, "time_total_s", stop={"time_total_s": 60})
    assert rankings(tmp_path) == [("60 s", ["fast", "slow"])]
    assert compare(tmp_path).improvements()[0][3:] == ((1, None, None), "60 s")


@pytest.mark.parametrize("name", ["r.csv", "r-runs.csv", "r-curves.png", "r-aggregates.png"])
def test_a_file_that_the_report_did_not_write_is_never_replaced(tmp_path, quick_plots, name):
    fake_run(tmp_path, "a", "coinrun", 0, [6])
    out = tmp_path / "pages/r.html"
    mine = write(out.with_name(name), "mine")
    with pytest.raises(InputError, match=f"would replace .*{name}"):
        write_report([tmp_path], out, False)
    assert [(file, file.read_text()) for file in out.parent.iterdir()] == [(mine, "mine")]

    mine.unlink()
    write_report([tmp_path], out, False)
    write(mine, "edited")
    with pytest.raises(InputError, match=name):
        write_report([tmp_path], out, False)
    assert mine.read_text() == "edited"


def test_a_report_replaces_its_own_files_and_removes_an_outdated_plot(tmp_path, quick_plots):
    out = tmp_path / "pages/r.html"
    for seed in (0, 1):
        fake_run(tmp_path, "a", "coinrun", seed, [6])
        write_report([tmp_path], out, False)
    assert len(list(csv.DictReader(out.with_name("r-runs.csv").open()))) == 2
    quick_plots.update({"train-test": False, "aggregates": False})
    write(out.with_name("r-aggregates.png"), "mine")
    write_report([tmp_path], out, False)
    assert not out.with_name("r-train-test.png").exists()
    assert out.with_name("r-aggregates.png").read_text() == "mine"


def test_env_faults_are_counted(tmp_path, quick_plots, capsys):
    for seed, faults in enumerate((3, 0, 4)):
        fake_run(tmp_path, "a", "coinrun", seed, [5, 6], faults=faults)
    write_report([tmp_path], tmp_path / "r.html", False)
    assert "Env faults: 7, in 2 of 3 runs" in capsys.readouterr().out
    assert "Env faults: 7, in 2 runs" in (tmp_path / "r.html").read_text()
    runs = csv.DictReader((tmp_path / "r-runs.csv").open())
    assert {row["seed"]: row["env_faults"] for row in runs} == {"0": "3", "1": "0", "2": "4"}
    assert next(csv.DictReader((tmp_path / "r.csv").open()))["env_faults"] == "7"


def test_a_report_holds_no_credentials_and_imports_nothing_that_a_run_names(
    workspace, tmp_path, quick_plots
):
    for seed in (0, 1):
        folder = fake_run(tmp_path, "a", "coinrun", seed, [6])
        record = json.loads((folder / "run.json").read_text())
        record["requested"] |= {"restore": f"s3://key:hunter2@bucket/{seed}"}
        record["requested"] |= {"env": "came_with_it:CartPole-v1", "run": "Unknown"}
        write(folder / "run.json", json.dumps(record))
    write(folder / "error.txt", "cannot upload to s3://key:hunter2@bucket")
    write(workspace / "came_with_it.py", "")
    write_report([tmp_path], tmp_path / "r.html", False)
    text = "".join(file.read_text() for file in tmp_path.glob("r*.*"))
    assert "s3://***@bucket/1" in text
    assert "hunter2" not in text
    assert "came_with_it" not in sys.modules


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    use_workspace(ROOT)
    root = tmp_path_factory.mktemp("report")
    shutil.copytree(DATA / "format_1", root / "old")
    sent = shutil.copytree(DATA / "format_1/format-1", root / "sent")
    (description,) = sent.rglob("checkpoint.json")
    values = json.loads(description.read_text())
    del values["description_sha256"]
    values["experiment"]["env"] = "someone_elses_env"
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()
    description.write_text(json.dumps(values | {"description_sha256": digest}))
    for seed in (0, 1):
        fake_run(root, HOSTILE, "coinrun", seed, [5, 6 + seed], test=5)
    write(fake_run(root, "b", "maze", 0, [5], None) / "error.txt", "<script>alert(1)</script>")
    fake_run(root, "b", "maze", 1, [5], "interrupted")
    with (fake_run(root, "b", "maze", 2, [5]) / "result.json").open("a") as stream:
        stream.write('{"timesteps_to')
    write(fake_run(root, "b", "maze", 3, [5]) / "run.json", "{")
    held = os.open(fake_run(root, "b", "maze", 4, [5], None), os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    with output.errors.capture() as notices:
        write_report([root], root / "pages/report.html", True)
    os.close(held)
    write(root / "notices.txt", notices.get())
    return root / "pages"


def test_the_page_and_the_terminal_say_why_a_clip_is_missing(report):
    for file in (report / "report.html", report.parent / "notices.txt"):
        (line,) = (line for line in file.read_text().splitlines() if "No clip" in line)
        assert "No clip of CartPole-v1: sent" in line
        assert "someone_elses_env" in line


def test_a_clip_that_ends_the_recording_process_does_not_lose_the_others(tmp_path, monkeypatch):
    script = """if True:
        import os, sys
        log, *paths = sys.argv[2:]
        for checkpoint in paths[::2]:
            checkpoint == "crashes" and os._exit(9)
            print("no frames" * (checkpoint == "blind"), file=open(log, "a"), flush=True)
        """
    monkeypatch.setattr(clips, "module_command", lambda _: [sys.executable, "-S", "-c", script])
    jobs = [(name, f"{name}.mp4") for name in ("fine", "crashes", "blind", "good")]
    assert clips.record_clips(tmp_path, jobs) == {
        "crashes.mp4": "the recording process ended with status 9.",
        "blind.mp4": "no frames",
    }


def test_each_run_is_shown_as_it_is(report):
    rows = list(csv.DictReader((report / "report-runs.csv").open()))
    statuses = sorted(row["status"] for row in rows if row["experiment"] == "b")
    assert statuses == ["failed", "half-written", "half-written", "interrupted", "live"]
    means = {
        row["experiment"]: row["mean"] for row in csv.DictReader((report / "report.csv").open())
    }
    assert float(means[f"'{HOSTILE}"]) == pytest.approx(0.3)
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
    file = write(tmp_path / "a.html", "\n".join(x for x in lines if "Security" not in x) + probe)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync --dump-dom"
    flags += " --disable-background-networking --disable-component-update"
    flags += " --no-sandbox" * (os.geteuid() == 0)
    offline = ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={tmp_path / 'profile'}"]
    dom = run(["chromium", *flags.split(), *offline, file.as_uri()]).stdout
    assert json.loads(dom.partition("<title>")[2].partition("</title>")[0]) == {
        "title": "procgen-kit report",
        "cell": len(HOSTILE),
        "scripts": 1,
        "images": [True] * 3,
        "videos": [True],
        "fetched": 0,
    }
