"""A result means what its label says, and the best weights are kept."""

import json
import re
import time

import gymnasium
import numpy as np
import pytest
import torch
from helpers import SMALL_PPO, experiment, results, write, write_experiments

import procgen_kit as pk
from algorithms.policy_gradient.ppo import PPO
from procgen_kit import interruption
from procgen_kit.api import Algorithm, Callbacks, Policy, SamplingConfig
from procgen_kit.checkpoints.search import best_checkpoint, numbered

SPACE = gymnasium.spaces.Box(-9, 9, (1,))


class Echo(gymnasium.Env):
    """Each episode is one step, which pays the action."""

    observation_space = action_space = SPACE

    def reset(self, *, seed=None, options=None):
        return np.zeros(1), {}

    def step(self, action):
        return np.zeros(1), float(action[0]), True, False, {}


class Constant(Policy):
    def __init__(self):
        super().__init__()
        self.register_buffer("action", torch.zeros(1))

    def act(self, observations, explore):
        return (self.action * (1 if explore else -1)).expand(len(observations), 1), {}


class Scripted(Algorithm):
    """Update n makes the policy earn RETURNS[n - 1] in training, and its negative when greedy."""

    RETURNS = (1, 5, -3, 2, -1, 0)
    config_class = SamplingConfig

    @classmethod
    def make_policy(cls, config, task):
        return Constant()

    def learn(self, batch):
        self.policy.action.fill_(self.RETURNS[self.timesteps // 16])
        return {}


def scripted(iterations=6, top=None, **config):
    config |= {"train_batch_size": 16, "normalize_actions": False}
    return experiment(Echo, Scripted, {"training_iteration": iterations}, top, **config)


def best_return(folder):
    return float(pk.load_agent(folder, best=True).policy.action)


@pytest.mark.parametrize("top", [{}, {"checkpoint_freq": 1, "keep_checkpoints_num": 1}])
def test_the_best_checkpoint_has_the_weights_that_earned_the_best_return(tmp_path, top):
    with pk.Trainer(scripted(top=top), local_dir=tmp_path) as trainer:
        trainer.train()
    assert best_return(tmp_path) == 5
    names = sorted(path.name for path in trainer.run_dir.glob("*checkpoint_*"))
    assert names == ["best_checkpoint_000002", "checkpoint_000006"]
    assert float(pk.load_agent(tmp_path).policy.action) == 0


def test_an_evaluation_decides_which_is_best(tmp_path):
    given = scripted(evaluation_interval=1, evaluation_config={"explore": False})
    with pk.Trainer(given, local_dir=tmp_path) as trainer:
        trainer.train()
    assert best_return(tmp_path) == -3
    assert best_checkpoint(trainer.run_dir).description.result["best"]["value"] == 3


def test_a_resumed_run_keeps_its_earlier_best(tmp_path):
    for iterations in (3, 6):
        with pk.Trainer(scripted(iterations), local_dir=tmp_path, resume=True) as trainer:
            trainer.train()
    assert best_return(tmp_path) == 5


def test_a_few_lucky_episodes_do_not_make_weights_the_best(tmp_path):
    with pk.Trainer(
        scripted(), overrides={"config.train_batch_size": 1}, local_dir=tmp_path
    ) as run:
        run.train()
    assert best_checkpoint(run.run_dir) is None


def test_the_commands_name_and_take_the_best(tmp_path, cli):
    given = experiment(stop={"training_iteration": 4}, top={"keep_checkpoints_num": 1}, **SMALL_PPO)
    file = write_experiments(tmp_path, a=given)
    text = cli("train", "-f", file, "--local-dir", tmp_path, "--in-process").stdout
    (best,) = tmp_path.glob("a/*/best_checkpoint_*")
    assert f"Best: {best} (training return" in text
    assert "Stopped by stop.training_iteration, after " in text
    assert f"Checkpoint: {best} " in cli("rollout", tmp_path / "a", "--best").stdout
    assert "checkpoint_000004 " in cli("rollout", tmp_path / "a").stdout
    pytest.importorskip("onnx")
    assert str(best) in cli("export", tmp_path, "--best", "--out", tmp_path / "a.onnx").stdout


class CoinToss(Echo):
    """Its losing branch has a bug."""

    def __init__(self, chance_of_losing):
        self.chance = chance_of_losing

    def reset(self, *, seed=None, options=None):
        gymnasium.Env.reset(self, seed=seed)
        return np.zeros(1), {}

    def step(self, action):
        if self.np_random.random() < self.chance:
            raise KeyError("the losing branch")
        return np.zeros(1), 1.0, True, False, {}


def toss(chance, steps=4000, **config):
    stop = {"timesteps_total": steps}
    return experiment(lambda: CoinToss(chance), "RandomPolicy", stop, seed=0, **config)


@pytest.mark.parametrize("chance", [0.5, 0.03])
def test_frequent_env_faults_fail_the_run(chance):
    with pytest.raises(KeyError, match=r"losing branch'\nThe env failed in \d+ of \d+ episodes"):
        pk.Trainer(toss(chance, num_envs_per_env_runner=16)).train()


def test_rare_env_faults_are_survived_and_counted_over_all_launches(tmp_path):
    counts = []
    for steps in (4000, 8000):
        with pk.Trainer(toss(0.002, steps), local_dir=tmp_path, resume=True) as trainer:
            result = trainer.train()
        counts.append(result["fault_tolerance"]["num_env_faults"])
        assert counts[-1] + result["episodes_total"] == steps
    assert 0 < counts[0] < counts[1]


def test_faults_in_evaluation_alone_fail_the_run():
    chances = {"env_config": {"chance_of_losing": 0}, "evaluation_interval": 1}
    chances["evaluation_config"] = {"env_config": {"chance_of_losing": 0.5}}

    def make(**options):
        return CoinToss(**options)

    with pytest.raises(KeyError, match="losing branch"):
        pk.Trainer(toss(0, **chances) | {"env": make}).train()


def test_the_closing_lines_count_the_env_faults(workspace, cli):
    code = """
        from test_honest_results import CoinToss
        from procgen_kit.api import register_env
        register_env("toss")(lambda options: CoinToss(0.002))
    """
    write(workspace / "envs/toss.py", code)
    file = write_experiments(workspace, a=toss(0) | {"env": "toss"})
    text = cli("train", "-f", file, "--local-dir", workspace, "--in-process").stdout
    assert f"Env faults: {results(workspace)[-1]['fault_tolerance']['num_env_faults']}," in text


class Stopping(Callbacks):
    def on_train_result(self, *, result, **kwargs):
        result["done"] = result["training_iteration"] == 3


@pytest.mark.parametrize(
    ("stop", "callbacks"),
    [({"training_iteration": 3}, None), ({"time_total_s": 0.3}, None), (None, Stopping())],
)
def test_a_run_that_evaluates_ends_with_an_evaluation(stop, callbacks):
    given = experiment(stop=stop, evaluation_interval=1000, **SMALL_PPO)
    assert pk.Trainer(given, callbacks=callbacks).train()["evaluation"]["episodes_total"] == 10


def test_the_last_result_after_a_stop_by_time_has_the_learners_metrics():
    class Slow(PPO):
        def learn(self, batch):
            if self.timesteps:
                trainer.loop.recorder.discount(-3600)
                interruption.allow_seconds(0)
            return super().learn(batch)

    trainer = pk.Trainer(experiment(run=Slow, stop={"time_total_s": 3600}, **SMALL_PPO))
    first, last = trainer.step(), trainer.step()
    assert last["stop_reason"] == "time_total_s"
    assert last["learners"] == first["learners"]
    assert "policy_loss" in last["learners"]["default_policy"]


def test_time_between_steps_is_not_training_time(monkeypatch):
    trainer, clock = pk.Trainer(experiment(stop={"time_total_s": 600}, **SMALL_PPO)), time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 3600)
    assert not trainer.step()["done"]


@pytest.mark.parametrize("edit", [0, 10**9, "gone"])
def test_a_callback_adds_to_a_result_but_changes_no_counter(tmp_path, capsys, edit):
    class Editing(Callbacks):
        def on_train_result(self, *, result, **kwargs):
            result["custom_metrics"]["mine"] = 7
            for key in ("timesteps_total", "training_iteration", "time_total_s", "stop_reason"):
                result.pop(key) if edit == "gone" else result.update({key: edit})

    given = experiment(stop={"timesteps_total": 600}, **SMALL_PPO)
    with pk.Trainer(given, local_dir=tmp_path, callbacks=Editing()) as trainer:
        trainer.train()
    rows = [(row["timesteps_total"], row["custom_metrics"]["mine"]) for row in results(tmp_path)]
    assert rows == [(256, 7), (512, 7), (600, 7)]
    assert capsys.readouterr().err.count("may add keys to a result, but not change") == 1


@pytest.fixture
def on_two_levels(tmp_path):
    options = {"env_name": "bossfight", "num_levels": 2, "start_level": 3}
    given = experiment("procgen_env_wrapper", "RandomPolicy", {"timesteps_total": 8})
    given["config"] = {"env_config": options, "train_batch_size": 8, "horizon": 5}
    return write_experiments(tmp_path, a=given)


def test_rollout_plays_all_levels_and_says_what_it_played(tmp_path, cli, on_two_levels):
    def levels(*arguments):
        text = cli("rollout", *where, "--json", tmp_path / "a.json", *arguments).stdout
        episodes = json.loads((tmp_path / "a.json").read_text())["episodes"]
        return text, {episode["level_seed"] for episode in episodes}

    where = ("-f", on_two_levels, "--local-dir", tmp_path)
    cli("train", *where, "--in-process")
    text, seeds = levels()
    assert len(seeds) == 5
    assert f"Run: a, {next(tmp_path.glob('a/*'))}\nGame: bossfight, all levels in easy" in text
    text, seeds = levels("--config", '{"env_config": {"num_levels": 2}}')
    assert seeds <= {3, 4}
    assert "Game: bossfight, levels 3 to 4" in text

    cli("train", *where, "--in-process", "--set", "config.env_config.env_name=starpilot")
    process = cli("rollout", *where)
    assert "Game: starpilot" in process.stdout
    assert "It has config.env_config.env_name=starpilot." in process.stderr


def test_rollout_in_another_env_leaves_the_first_envs_options_behind(workspace, cli):
    code = """
        from corridor import Corridor
        from procgen_kit.api import Options, register_env

        class Short(Options):
            length: int = 2
            colour: str = "red"

        class Long(Options):
            length: int = 9

        register_env("short", Short)(lambda options: Corridor(options.length))
        register_env("long", Long)(lambda options: Corridor(options.length))
    """
    write(workspace / "envs/corridors.py", code)
    path = pk.Trainer(experiment("short", "RandomPolicy")).save(workspace / "saved")
    assert "steps: 9" in cli("rollout", path, "--env", "long").stdout
    changes = '{"env_config": {"length": 5}}'
    assert "steps: 5" in cli("rollout", path, "--env", "long", "--config", changes).stdout


def test_after_a_sweep_rollout_plays_the_trial_that_ranked_first(tmp_path, cli, monkeypatch):
    config = SMALL_PPO | {"seed": 0, "horizon": {"grid_search": [2, 8, 4]}}
    file = write_experiments(tmp_path, a=experiment(stop={"training_iteration": 1}, **config))
    monkeypatch.setenv("PROCGEN_KIT_CHECKPOINT_NOTE", str(tmp_path / "note"))
    text = cli("train", "-f", file, "--local-dir", tmp_path, "--in-process").stdout
    assert re.search(r"1 +a horizon=8", text)
    (winner,) = numbered(next(tmp_path.glob("a/*horizon=8*")))
    assert (tmp_path / "note").read_text() == str(winner)
    assert f"Checkpoint: {winner}" in cli("rollout", "-f", file, "--local-dir", tmp_path).stdout


def test_rollout_replaces_no_stored_file_and_no_earlier_video(tmp_path, cli, on_two_levels):
    cli("train", "-f", on_two_levels, "--local-dir", tmp_path, "--in-process")
    (stored,) = tmp_path.rglob("result.json")
    assert "belongs to a stored run" in cli("rollout", tmp_path, "--json", stored, status=2).stderr
    for _ in range(2):
        cli("rollout", tmp_path, "--episodes", 1, "--seed", 0, "--video-dir", tmp_path / "videos")
    assert len(list(tmp_path.glob("videos/*.mp4"))) == 2
