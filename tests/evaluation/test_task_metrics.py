import json

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from helpers import experiment, make_trial, write

import procgen_kit as pk
from procgen_kit.api import Callbacks, InputError
from procgen_kit.checkpoints.search import best_checkpoint

ENV = """
import gymnasium
from procgen_kit.api import register_env

@register_env("alternating")
class Alternating(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(2)

    def __init__(self, options):
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes, self.steps = self.episodes + 1, 0
        return 0, {}

    def step(self, action):
        self.steps += 1
        ends = self.steps == 2
        return 0, 1.0, ends, False, {"is_success": ends and self.episodes % 2 == 1}
"""
CALLBACKS = """
from procgen_kit.api import Callbacks

class CustomCallbacks(Callbacks):
    ended = 0

    def on_episode_end(self, *, episode, **kwargs):
        self.ended += 1
        episode.custom_metrics.update(ended=self.ended, evaluating=episode.in_evaluation)
"""


def test_metrics_appear_in_training_evaluation_and_rollout(tmp_path, cli, monkeypatch):
    write(tmp_path / "envs" / "alternating.py", ENV)
    write(tmp_path / "callbacks.py", CALLBACKS)
    monkeypatch.chdir(tmp_path)
    pk.use_workspace(tmp_path)
    config = {"train_batch_size": 8, "evaluation_interval": 1, "evaluation_duration": 3}
    stop = {"evaluation/custom_metrics/ended_max": 6}
    with pk.Trainer(experiment("alternating", "RandomPolicy", stop, **config)) as trainer:
        trainer.step()
        result = trainer.step()
        path = trainer.save(tmp_path / "saved")
        scored = pk.evaluate(trainer.agent, 3).custom_metrics

    def some(metrics):
        return [metrics[key] for key in ("is_success_mean", "ended_max", "evaluating_mean")]

    assert some(result["custom_metrics"]) == [0.5, 8, 0]
    assert some(result["evaluation"]["custom_metrics"]) == [1, 6, 1]
    assert result["done"]
    assert some(scored) == [1, 3, 1]
    for more in ([], ["--out", "steps.pkl"]):
        printed = cli("rollout", path, "--episodes", 3, "--json", "score.json", *more)
        assert "custom_metrics/is_success_mean: 1" in printed.stdout
        summary = json.loads((tmp_path / "score.json").read_text())
        assert some(summary["custom_metrics"]) == [1, 3, 1]
        assert summary["episodes"][2]["custom_metrics"]["ended"] == 3


def test_is_success_is_counted_under_rllib_too(tmp_path):
    from procgen_kit.rllib.stock_rollout import local_runner

    write(tmp_path / "envs" / "alternating.py", ENV)
    pk.use_workspace(tmp_path)
    runner = local_runner(make_trial("alternating", "rllib/PPO", model={"fcnet_hiddens": [2]}))
    runner.sample(num_episodes=2)
    outcomes = runner.env.unwrapped.drain().outcomes
    assert [outcome.custom_metrics for outcome in outcomes] == [{"is_success": s} for s in (1, 0)]


class Scripted(Callbacks):
    """Tells the env which iteration it is."""

    iteration = 0

    def on_train_result(self, **kwargs):
        self.iteration += 1


@pytest.mark.parametrize(
    ("metric", "iteration", "value"),
    [
        (None, 5, 4),
        ("evaluation/custom_metrics/is_success_mean", 3, 1),
        ("-evaluation/custom_metrics/is_success_mean", 4, -0.25),
        ("custom_metrics/is_success_mean", 2, 1),  # Its episodes were played by earlier weights.
        ("-custom_metrics/is_success_mean", 3, -0.25),
        ("custom_metrics/misspelt_mean", None, None),
    ],
)
def test_a_metric_chooses_the_best_checkpoint(metric, iteration, value, tmp_path, capsys):
    clock = Scripted()

    class Task(gymnasium.Env):
        observation_space = action_space = spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            return 0, {}

        def step(self, action):
            success = np.float32([0.5, 0.5, 1, 0.25, 0.5][clock.iteration])
            return 0, clock.iteration, True, False, {"is_success": success}

    config = {"train_batch_size": 10, "evaluation_interval": 1, "evaluation_duration": 1}
    top, stop = {"best_checkpoint_metric": metric}, {"training_iteration": 5}
    values = experiment(Task, "RandomPolicy", stop, top, **config)
    with pk.Trainer(values, local_dir=tmp_path, callbacks=clock) as trainer:
        trainer.train()
    best = best_checkpoint(trainer.run_dir)
    if iteration is None:
        assert best is None
        assert "metrics were: is_success_mean" in " ".join("".join(capsys.readouterr()).split())
    else:
        result = best.description.result
        assert (result["training_iteration"], result["best"]["value"]) == (iteration, value)


@pytest.mark.parametrize(
    ("top", "message"),
    [
        ({"best_checkpoint_metric": "is_success"}, "should be like"),
        ({"best_checkpoint_metric": "evaluation/custom_metrics/a_mean"}, "evaluation_interval"),
        (
            {"best_checkpoint_metric": "custom_metrics/a_mean", "keep_best_checkpoint": False},
            "needs keep_best_checkpoint",
        ),
    ],
)
def test_a_metric_that_cannot_rank_is_refused(top, message):
    with pytest.raises(InputError, match=message):
        make_trial(top=top)
