"""Search with Optuna."""

import json
import os
import shutil
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from helpers import DATA, SMALL_PPO, experiment, kit, make_trial, write_experiments

from procgen_kit.errors import InputError
from procgen_kit.experiment.scheduler import parse_scheduler
from procgen_kit.experiment.search_space import SearchSpace, parse_search
from procgen_kit.loading.trials import load_trials
from procgen_kit.runs.result_files import read_results
from procgen_kit.runs.study import Objective, Study, StudyTrial
from procgen_kit.training.trainer import Trainer

pytest.importorskip("optuna")
RANGES = {"lr": {"loguniform": [1e-4, 1e-1]}, "lambda": {"choice": [0.8, 0.95]}}


def search_file(folder, top=None, iterations=2, **config):
    top = {"search": {"type": "optuna", "n_startup_trials": 2}, "num_samples": 3} | (top or {})
    stop = {"training_iteration": iterations}
    return write_experiments(folder, a=experiment(stop=stop, top=top, **SMALL_PPO | config))


def study_in(folder):
    (file,) = folder.glob("a/search_*/study.json")
    return json.loads(file.read_text())["trials"]


def on(*games):
    return [make_trial("procgen_env_wrapper", env_config={"env_name": game}) for game in games]


def test_a_search_scores_over_seeds_resumes_and_writes_the_best(cli, tmp_path, monkeypatch):
    command = ("train", "-f", search_file(tmp_path, **RANGES), "--in-process", "-s", 1, "-s", 2)
    steps, step = [], Trainer.step

    def interrupted_step(self):
        steps.append(self.run_dir)
        if len(steps) == 5:  # The second trial's first run has begun, and its second has not.
            os.kill(os.getpid(), signal.SIGTERM)
        return step(self)

    monkeypatch.setattr(Trainer, "step", interrupted_step)
    cli(*command, "--local-dir", tmp_path, status=143)
    before = study_in(tmp_path)
    assert [trial["state"] for trial in before] == ["complete", "running"]
    printed = cli(*command, "--local-dir", tmp_path, "--resume").stdout

    trials = study_in(tmp_path)
    assert (trials[0], trials[1]["params"]) == (before[0], before[1]["params"])
    assert len(list(tmp_path.glob("a/*/run.json"))) == 6
    assert steps.count(steps[0]) == 2
    assert len({trial["params"]["config.lr"] for trial in trials}) == 3
    for trial in trials:
        last = [read_results(tmp_path / "a" / run)[-1] for run in trial["runs"]]
        assert [each["training_iteration"] for each in last] == [2, 2]
        assert trial["score"] == pytest.approx(sum(r["episode_reward_mean"] for r in last) / 2)

    best = max(trials, key=lambda trial: trial["score"])
    (file,) = tmp_path.glob("a/search_*/best.yaml")
    (ran,) = load_trials(tmp_path / "a" / best["runs"][0] / "experiment.yaml")
    assert [trial.config.seed for trial in load_trials(file)] == [1, 2]
    assert load_trials(file)[0].config == ran.config
    assert f"config.lr={ran.config.lr}" in printed
    changed = ("--local-dir", tmp_path, "--resume", "--set", "config.gamma=0.5")
    assert "changed in config.gamma" in cli(*command, *changed, status=2).stderr


@pytest.mark.parametrize("mode", ["max", "min"])
def test_suggestions_follow_the_scores(mode):
    from procgen_kit.rllib.optuna_search import suggest

    space = SearchSpace({"config": {"x": {"uniform": [0, 1]}, "n": {"randint": [1, 3]}}})
    options, trials = parse_search({"type": "optuna", "mode": mode}), []
    for number in range(20):
        x, state = (number + 0.5) / 20, {3: "pruned", 7: "failed"}.get(number, "complete")
        params = {"config.x": x, "config.n": 1 + number % 2}
        trials.append(StudyTrial(params=params, state=state, score=None if number == 7 else x))
    suggested = suggest(space, options, 0, trials, 9)
    assert suggested == suggest(space, options, 0, trials, 9)
    xs, ns = zip(*(space.values(trial.params) for trial in suggested), strict=True)
    assert abs(sorted(xs)[4] - (mode == "max")) < 0.25
    assert set(ns) <= {1, 2}


def test_asha_judges_a_trial_by_its_mean_normalised_return(tmp_path):
    from procgen_kit.rllib.schedulers import SearchASHA

    coinrun, bigfish = games = on("coinrun", "bigfish")  # Their ranges are 5 to 10, and 1 to 40.
    trials = [{tmp_path / f"c{n}": coinrun, tmp_path / f"b{n}": bigfish} for n in range(3)]

    def result(score):
        return {"timesteps_total": 10, "episode_reward_mean": score, "stop_reason": None}

    for name, score in (("c0", 7.5), ("b0", 1)):  # An earlier launch's trial, with a mean of 0.25.
        (tmp_path / name).mkdir()
        (tmp_path / name / "result.json").write_text(json.dumps(result(score)) + "\n")
    options = parse_scheduler({"type": "asha", "grace_period": 10, "reduction_factor": 2})
    asha = SearchASHA(options, 100, trials, Objective("episode_reward_mean", games))
    reports = [("c1", 5), ("b1", 14), ("c1", 5), ("b2", 0), ("c2", 10)]
    verdicts = [asha._loses(str(tmp_path / name), result(score)) for name, score in reports]
    assert verdicts == [False, True, True, False, False]


@pytest.mark.slow
@pytest.mark.ray
def test_asha_prunes_a_search_under_tune(tmp_path):
    """The metric is the time of day, so the later trial loses."""
    (tmp_path / "callbacks.py").write_text(CALLBACKS)
    ranked = {"metric": "custom_metrics/clock", "mode": "min"}
    asha = {"type": "asha", "time_attr": "training_iteration", "grace_period": 1}
    top = {"search": {"type": "optuna"} | ranked, "scheduler": asha | ranked, "num_samples": 2}
    file = search_file(tmp_path, top, 12, **RANGES)
    kit("train", "-f", file, "--local-dir", tmp_path / "out", cwd=tmp_path)

    first, second = study_in(tmp_path / "out")
    assert (first["state"], second["state"]) == ("complete", "pruned")
    assert read_results(tmp_path / "out/a" / second["runs"][0])[-1]["stop_reason"] == "scheduler"
    (best,) = load_trials(next(tmp_path.glob("out/a/search_*/best.yaml")))
    assert best.config.lr == pytest.approx(first["params"]["config.lr"], rel=1e-3)
    assert best.scheduler is None


CALLBACKS = """
from procgen_kit.api import Callbacks


class CustomCallbacks(Callbacks):
    def on_train_result(self, *, result, **_):
        result.setdefault("custom_metrics", {})["clock"] = result["timestamp"]
"""


@pytest.mark.parametrize(
    ("top", "config", "message"),
    [
        ({"search": "hyperopt"}, RANGES, "search.type"),
        ({"num_samples": 1}, {"gamma": {"uniform": [0, 1.01]}}, "config.gamma"),
        ({}, {"lr": {"choice": [0.1, {"uniform": [0.1, 1]}]}}, "no range inside a choice"),
        ({"scheduler": {"type": "asha", "mode": "min"}}, RANGES, "same metric and mode"),
    ],
)
def test_a_bad_search_is_refused_when_it_is_loaded(tmp_path, top, config, message):
    with pytest.raises(InputError, match=message):
        load_trials(search_file(tmp_path, top, **config))


def test_a_search_without_a_range_is_refused_before_training(cli, tmp_path):
    command = ("train", "-f", search_file(tmp_path), "--in-process", "--local-dir", tmp_path)
    assert "needs a range" in cli(*command, status=2).stderr


def test_returns_without_a_score_range_are_not_averaged_over_games():
    with pytest.raises(InputError, match="CartPole-v1 has no score range"):
        Objective("episode_reward_mean", [*on("coinrun"), make_trial()])


def test_a_study_of_format_1_opens(tmp_path):
    shutil.copytree(Path(DATA, "study_1"), tmp_path / "search_2026_abcd")
    space = SearchSpace({"search": "optuna", "config": RANGES})
    with ExitStack() as stack:
        trials = Study.newest(tmp_path, space, stack).trials
    assert [(space.values(t.params), t.state, t.score) for t in trials] == [
        ([0.01235, 0.95], "complete", 21.5),
        ([0.002, 0.8], "running", None),
    ]
