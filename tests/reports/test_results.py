"""`load_results`, and the scores that are computed from its table."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest
from helpers import DATA, run
from synthetic_runs import REAL_RUN, on_games, write_run

from procgen_kit import final_scores, label_methods, load_results
from procgen_kit.cli.report import report
from procgen_kit.errors import InputError
from procgen_kit.layout import POLICY
from procgen_kit.reports import page, statistics
from procgen_kit.reports.results import ResultsWarning
from procgen_kit.reports.scores import scores_by_method

pytestmark = pytest.mark.filterwarnings("error::procgen_kit.reports.results.ResultsWarning")


def values(column):
    return [None if each != each else each for each in column]


def grade(folder):
    """Give a run release 1's stored score of 5.4, and a checkpoint that it belongs to."""
    shutil.copy(DATA / "grade_1/score.json", folder)
    digest = json.loads((folder / "score.json").read_text())["policy_sha256"]
    describe_checkpoint(folder, 9, digest)
    return folder


def describe_checkpoint(folder, number, digest):
    (folder / f"checkpoint_{number}").mkdir()
    description = json.dumps({"sha256": {POLICY: digest}})
    (folder / f"checkpoint_{number}/checkpoint.json").write_text(description)


def test_a_row_is_a_run_and_an_iteration_with_the_settings_that_differ(tmp_path):
    write_run(tmp_path, "a", "coinrun", 3, [None, 6], lr=0.1)
    write_run(tmp_path, "a", "bigfish", 4, [{"custom_metrics": {"x": 2}}, 40], lr=0.02)
    table = load_results(tmp_path, tmp_path / "a")
    assert table[["method", "game", "seed", "config.lr", "timesteps_total"]].values.tolist() == [
        ["a lr=0.02", "bigfish", 4, 0.02, 100],
        ["a lr=0.02", "bigfish", 4, 0.02, 200],
        ["a lr=0.1", "coinrun", 3, 0.1, 100],
        ["a lr=0.1", "coinrun", 3, 0.1, 200],
    ]
    assert values(table["normalized_return"]) == [None, 1, None, 0.2]
    assert values(table["custom_metrics/x"]) == [2, None, None, None]
    assert [key for key in table if "config" in key] == ["config.lr"]
    assert set(load_results(tmp_path, settings=["config.gamma"])["config.gamma"]) == {0.99}
    with pytest.raises(InputError, match=r"Did you mean 'config\.gamma'"):
        load_results(tmp_path, settings=["gamma"])


def test_a_run_of_release_1_has_every_number_of_its_own_csv():
    table, stored = load_results(REAL_RUN), list(csv.DictReader((REAL_RUN / "progress.csv").open()))
    assert set(table["game"]) == {"CartPole-v1"}
    assert table["normalized_return"].isna().all()
    for key in stored[0].keys() - {"date", "done", "stop_reason"}:
        assert list(table[key]) == pytest.approx([float(row[key]) for row in stored]), key


def test_a_grade_of_release_1_is_read_until_the_run_is_trained_further(tmp_path):
    folder = grade(write_run(tmp_path, "a", "coinrun", 0, [7, 8]))
    describe_checkpoint(folder, 10, "passed the budget")
    table = load_results(tmp_path)
    assert values(table["graded_return"]) == [None, 5.4]
    assert list(final_scores(table)["normalized_score"]) == pytest.approx([0.08])
    assert list(final_scores(table, "training")["score"]) == [8]
    assert list(final_scores(table[table["timesteps_total"] < 200])["score"]) == [7]
    describe_checkpoint(folder, 11, "trained further")
    assert load_results(tmp_path)["graded_return"].isna().all()


def test_unfinished_runs_are_in_the_table_but_not_counted(tmp_path):
    write_run(tmp_path, "a", "maze", 0, [6, 7])
    write_run(tmp_path, "a", "maze", 1, [{"episode_reward_mean": 9, "stop_reason": "interrupted"}])
    killed = write_run(tmp_path, "a", "maze", 2, [8, 9]) / "result.json"
    killed.write_bytes(killed.read_bytes()[:-9])
    (write_run(tmp_path, "a", "maze", 3, []) / "result.json").unlink()
    table = load_results(tmp_path)
    assert table[["seed", "status", "counted"]].values.tolist() == [
        *[[0, "finished", True]] * 2,
        [1, "interrupted", False],
        [2, "half-written", False],
    ]
    assert list(final_scores(table)["score"]) == [7]


@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("run.json", "{"),
        ("run.json", "[]"),
        ("run.json", '{"format_version": 1}'),
        ("run.json", '{"format_version": 2}'),
        ("result.json", '{"timesteps_total": 1}\n\0\0\n{"timesteps_total": 3}\n'),
        ("result.json", '{"timesteps_total": 1, "episode_reward_mean": "high"}\n'),
        ("result.json", '{"episode_reward_mean": 1}\n'),
        ("result.json", "7\n"),
        ("score.json", "{"),
    ],
)
def test_a_damaged_run_is_named_and_left_out(tmp_path, file, text):
    damaged = write_run(tmp_path, "a", "maze", 0, [6])
    (damaged / file).write_text(text)
    with pytest.warns(ResultsWarning, match=f"{damaged} is left out"):
        assert load_results(tmp_path).empty
    write_run(tmp_path, "a", "maze", 1, [7])
    with pytest.warns(ResultsWarning, match=f"{damaged} is left out"):
        assert list(load_results(tmp_path)["seed"]) == [1]


def test_a_callbacks_odd_results_neither_damage_a_run_nor_replace_a_column(tmp_path):
    results = [{"note": 1, "seed": 5, "list": [1]}, {"note": "text", "episode_reward_mean": 6}]
    write_run(tmp_path, "a", "maze", 0, results)
    table = load_results(tmp_path)
    assert [values(table[key]) for key in ("note", "seed", "result/seed")] == [
        [1, None],
        [0, 0],
        [5, None],
    ]


def test_a_storage_uri_gives_the_same_table(tmp_path):
    grade(write_run(tmp_path, "a b", "coinrun", 0, [6, 7]))
    (write_run(tmp_path, "c", "maze", 1, [8], lr=0.5) / "error.txt").write_text("broken")
    remote, local = load_results(tmp_path.as_uri()), load_results(tmp_path)
    assert remote.drop(columns="folder").equals(local.drop(columns="folder"))
    assert list(load_results((tmp_path / "c/PPO_0").as_uri())["experiment"]) == ["c"]
    with pytest.raises(InputError, match="there is no run"):
        load_results((tmp_path / "nothing").as_uri())


def test_an_agent_on_several_games_has_each_return_and_their_normalised_mean(
    tmp_path, monkeypatch, capsys
):
    last = on_games(coinrun=10, bigfish=1) | {"evaluation": on_games(coinrun=6, bigfish=40)}
    last["fault_tolerance"] = {"num_env_faults": 3}
    write_run(tmp_path, "a", ["coinrun", "bigfish"], 0, [on_games(coinrun=5), last])
    table = load_results(tmp_path)
    assert list(table["game"]) == ["coinrun"] * 2 + ["bigfish"] * 2
    assert values(table["episode_reward_mean"]) == [5, 10, None, 1]
    assert values(table["evaluation/normalized_return"]) == [None, 0.2, None, 1]
    assert values(table["mean_normalized_return"]) == [None, 0.5] * 2
    assert set(table["all_games/episode_reward_mean"]) == {99}

    monkeypatch.setattr(
        page, "plots", lambda _: dict.fromkeys(["curves", "train-test", "aggregates"])
    )
    report([tmp_path], tmp_path / "r.html")
    assert "Runs: 1 finished\nEnv faults: 3, in 1 of 1 runs" in capsys.readouterr().out
    (summary,) = csv.DictReader((tmp_path / "r.csv").open())
    assert [summary[key] for key in ("games", "runs", "mean")] == ["2", "1", "0.6"]
    rows = csv.DictReader((tmp_path / "r-runs.csv").open())
    assert [(row["game"], row["test_return"], row["mean_normalized_return"]) for row in rows] == [
        ("coinrun", "6.0", "0.6"),
        ("bigfish", "40.0", "0.6"),
    ]


def test_an_agent_on_all_games_is_no_seed_of_the_agents_on_one(tmp_path):
    write_run(tmp_path, "a", "all", 0, [on_games(maze=6)])
    write_run(tmp_path, "a", "maze", 1, [7])
    games = load_results(tmp_path).groupby("method", observed=True)["game"].nunique()
    assert games.to_dict() == {"a": 1, "a env_name=all": 16}


def test_the_bootstrap_resamples_an_agent_with_all_its_games(tmp_path):
    for seed, (coinrun, maze) in enumerate([(5, 10), (10, 5)]):
        write_run(
            tmp_path, "joint", ["coinrun", "maze"], seed, [on_games(coinrun=coinrun, maze=maze)]
        )
        write_run(tmp_path, "single", "coinrun", seed, [coinrun])
        write_run(tmp_path, "single", "maze", seed, [maze])
    scores = scores_by_method(final_scores(load_results(tmp_path)), "normalized_score")
    assert statistics.estimate(statistics.mean, scores["joint"]) == (0.5, 0.5, 0.5)
    assert statistics.estimate(statistics.mean, scores["single"]) == (0.5, 0, 1)


def test_a_curves_interval_is_that_of_each_of_its_points():
    curves = list(np.random.default_rng(0).normal(size=(3, 4, 5)))
    together = statistics.estimate(statistics.interquartile_mean, curves)
    alone = statistics.estimate(statistics.interquartile_mean, [game[2] for game in curves])
    assert [each[2] for each in together] == pytest.approx(alone)


def test_runs_with_different_budgets_are_scored_at_the_same_step(tmp_path):
    grade(write_run(tmp_path, "long", "coinrun", 0, [5, 6, 10]))
    grade(write_run(tmp_path, "short", "coinrun", 0, [8], batch=150))
    with pytest.warns(ResultsWarning, match="coinrun at 150"):
        scores = final_scores(load_results(tmp_path))
    assert scores[["score", "timesteps_total", "basis"]].values.tolist() == [
        [5.5, 150, "training"],
        [8, 150, "training"],
    ]


def test_a_shared_time_limit_or_an_overshoot_is_the_same_budget(tmp_path):
    end = {"episode_reward_mean": 9, "stop_reason": "time_total_s"}
    write_run(tmp_path / "timed", "fast", "maze", 0, [5, 6, end], stop={"time_total_s": 9})
    write_run(tmp_path / "timed", "slow", "maze", 0, [end], stop={"time_total_s": 9})
    assert list(final_scores(load_results(tmp_path / "timed"))["timesteps_total"]) == [300, 100]
    for name, batch in (("exact", 100), ("over", 130)):
        write_run(tmp_path / "steps", name, "maze", 0, [5, 6], batch=batch)
    assert list(final_scores(load_results(tmp_path / "steps"))["timesteps_total"]) == [200, 260]
    write_run(tmp_path / "timed", "longer", "maze", 0, [5, end], stop={"time_total_s": 99})
    with pytest.warns(ResultsWarning, match="maze at 100"):
        final_scores(load_results(tmp_path / "timed"))


def test_aggregates_use_only_the_games_that_every_method_has(tmp_path):
    for name, game in (("a", "coinrun"), ("a", "maze"), ("b", "maze")):
        write_run(tmp_path, name, game, 0, [6 if game == "maze" else 10])
    with pytest.warns(ResultsWarning, match="leave out coinrun"):
        scores = scores_by_method(final_scores(load_results(tmp_path)), "normalized_score")
    assert statistics.mean(scores["a"]) == 0.2


def test_methods_are_grouped_named_and_ordered(tmp_path):
    for epochs, lr in ((10, 0.1), (2, 0.1), (2, 0.2)):
        write_run(tmp_path, "a", "maze", 0, [epochs], num_epochs=epochs, lr=lr)
    table = load_results(tmp_path)
    with pytest.warns(ResultsWarning, match="'num_epochs=2' pools .*lr=0.1.*lr=0.2"):
        grouped = label_methods(table, group_by="config.num_epochs")
    assert list(grouped["method"].cat.categories) == ["num_epochs=2", "num_epochs=10"]
    named = label_methods(grouped, {"num_epochs=10": "Ten", "num_epochs=2": "A pair"})
    assert list(final_scores(named)["method"]) == ["Ten", "A pair", "A pair"]
    assert list(label_methods(named, ["Ten"])["episode_reward_mean"]) == [10]
    with pytest.raises(InputError, match="no method 'Tem'"):
        label_methods(named, ["Tem"])


def test_results_and_figures_need_neither_ray_nor_torch(tmp_path):
    grade(write_run(tmp_path, "a", "coinrun", 0, [6]))
    script = """if True:
        import sys, procgen_kit, procgen_kit.cli.report
        assert not {"pandas", "matplotlib"} & sys.modules.keys()
        import procgen_kit.reports.paper, procgen_kit.reports.page
        procgen_kit.load_results(sys.argv[1])
        assert not {"ray", "torch"} & sys.modules.keys()
        """
    run([sys.executable, "-c", script, tmp_path])
