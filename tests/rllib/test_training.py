"""Whole runs through the command line, under Ray."""

import csv
import json

import pytest
import torch
from helpers import SMALL_PPO, experiment, kit, newest_checkpoint, results, write, write_experiments

import procgen_kit as pk

ENV = """
    import gymnasium, numpy as np
    from procgen_kit.api import Options, register_env

    class CorridorOptions(Options):
        length: int = 5

    @register_env("corridor", CorridorOptions)
    class Corridor(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(0, 100, (1,))
        action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, options):
            self.length = options.length

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return np.zeros(1), {}

        def step(self, action):
            self.steps += 1
            return np.ones(1), float(action), self.steps == self.length, False, {}
"""
MODEL = """
    from torch import nn
    from procgen_kit.api import register_model

    @register_model("tiny")
    def tiny(space, options):
        return nn.Linear(1, 4)
"""
ALGORITHM = """
    from algorithms.policy_gradient.ppo import PPO
    from procgen_kit.api import register_algorithm

    @register_algorithm("LoudPPO")
    class LoudPPO(PPO):
        def learn(self, batch):
            return super().learn(batch) | {"envs": batch.rewards.shape[1]}
"""
CALLBACKS = """
    import os
    from procgen_kit.api import Callbacks

    class CustomCallbacks(Callbacks):
        def on_episode_end(self, *, episode, **kwargs):
            episode.custom_metrics["pid"] = os.getpid()
            if episode.level_seed is not None:
                with open(f"levels-{os.getpid()}", "a") as log:
                    print(episode.level_seed, file=log)

        def on_train_result(self, *, result, **kwargs):
            if result["training_iteration"] > 1:
                result["late"] = 7
"""
LEAGUE = SMALL_PPO | {"env_config": {"agents": 2, "size": 3}, "snapshot_interval": 64}
LEAGUE |= {"num_env_runners": 1, "train_batch_size": 64, "minibatch_size": 64}
ASHA = {
    "type": "asha",
    "metric": "evaluation/episode_reward_mean",
    "time_attr": "training_iteration",
    "grace_period": 2,
}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a workspace")
    write(folder / "envs/corridor.py", ENV)
    write(folder / "models/tiny.py", MODEL)
    write(folder / "algorithms/loud.py", ALGORITHM)
    write(folder / "callbacks.py", CALLBACKS)
    own = {"model": {"custom_model": "tiny"}, "env_config": {"length": 4}, "lr": 0.1, "seed": 0}
    file = write_experiments(
        folder,
        own=experiment(
            "corridor", "LoudPPO", {"timesteps_total": 3001}, num_env_runners=2, **SMALL_PPO | own
        ),
        levels=experiment(
            "procgen_env_wrapper",
            "custom/CustomRandomAgent",
            {"training_iteration": 3},
            {"checkpoint_freq": 1, "keep_checkpoints_num": 2},
            env_config={"env_name": "bossfight"},
            num_env_runners=2,
            num_envs_per_env_runner=4,
            train_batch_size=800,
        ),
        league=experiment("errands", "League", {"timesteps_total": 192}, **LEAGUE),
        asha=experiment(
            stop={"training_iteration": 3},
            top={"scheduler": ASHA},
            **SMALL_PPO | {"seed": {"grid_search": [1, 2]}, "evaluation_interval": 2},
        ),
    )
    return folder, kit("train", "-f", file, "--local-dir", "out", cwd=folder)


@pytest.mark.ray
def test_a_users_plug_ins_learn_in_remote_runners(trained):
    rows = results(trained[0] / "out/own")
    metrics = rows[-2]["custom_metrics"]
    assert len({metrics["pid_min"], metrics["pid_max"], rows[-2]["pid"]}) == 3
    assert rows[0]["learners"]["default_policy"]["envs"] == 16
    assert rows[0]["episode_reward_mean"] < 2.5 < 3.5 < rows[-1]["episode_reward_mean"]


@pytest.mark.ray
def test_the_run_ends_exactly_at_its_budget(trained):
    rows = results(trained[0] / "out/own")
    assert [row["timesteps_total"] for row in rows] == [*range(256, 3001, 256), 3001]
    assert [row["training_iteration"] for row in rows] == list(range(1, 13))
    assert [row["done"] for row in rows] == [False] * 11 + [True]
    assert rows[-1]["num_env_steps_sampled_lifetime"] == 3001
    assert rows[-1]["env_runners"]["episode_return_mean"] == rows[-1]["episode_reward_mean"]


@pytest.mark.ray
def test_a_league_grows_while_a_remote_runner_plays_it(trained):
    rows = results(trained[0] / "out/league")
    snapshots = [row["learners"]["default_policy"]["snapshots"] for row in rows]
    assert snapshots[0] < snapshots[1] < snapshots[2]
    assert set(rows[-1]["env_runners"]["agent_episode_returns_mean"]) == {"runner_0", "runner_1"}


@pytest.mark.ray
def test_runners_see_different_levels(trained):
    first, second = (set(log.read_text().split()) for log in trained[0].glob("levels-*"))
    assert len(first) > 5
    assert not first & second


@pytest.mark.ray
def test_the_folder_describes_the_run(trained):
    (folder,) = (trained[0] / "out/levels").iterdir()
    record = json.loads((folder / "run.json").read_text())
    assert record["requested"]["config"]["seed"] is None
    assert f"seed: {record['seed']}\n" in (folder / "experiment.yaml").read_text()
    assert "--local-dir out" in record["launches"][0]["command"]
    assert "torch" in record["launches"][0]["packages"]
    assert sorted(path.name[-1] for path in folder.glob("checkpoint_*")) == ["2", "3"]
    table = list(csv.DictReader((folder / "progress.csv").read_text().splitlines()))
    assert [row["late"] for row in table] == ["", "7", "7"]
    assert any(folder.glob("events.out.tfevents.*"))


@pytest.mark.ray
def test_the_output_is_the_kits_own(trained):
    folder, process = trained
    assert all(line.startswith("Note: ") for line in process.stderr.splitlines()), process.stderr
    assert "steps/s" in process.stdout
    assert "pid=" not in process.stdout
    assert f"Checkpoint: {newest_checkpoint(folder / 'out/own')}" in process.stdout
    assert "\nNext: " in process.stdout.partition(" Rank ")[0]


@pytest.mark.ray
def test_a_users_plug_ins_roll_out(trained):
    process = kit("rollout", "out/own", "--config", '{"explore": false}', cwd=trained[0])
    assert "Episode #4: reward: 4.0 steps: 4" in process.stdout


@pytest.mark.ray
def test_a_scheduler_can_rank_by_an_evaluation_that_not_every_result_has(trained):
    for folder in (trained[0] / "out/asha").iterdir():
        assert ["evaluation" in row for row in results(folder)] == [False, True, True]


@pytest.mark.ray
def test_tune_and_this_process_give_the_same_results(trained):
    (folder,) = (trained[0] / "out/asha").glob("*seed=1*")
    pk.use_workspace(trained[0])
    with pk.Trainer(folder / "experiment.yaml", overrides={"scheduler": None}) as trainer:
        here = [trainer.step() for _ in range(3)]
    for key in ("learners", "episode_reward_mean", "timesteps_total"):
        assert [row[key] for row in here] == [row[key] for row in results(folder)]
    assert here[-1]["evaluation"]["env_runners"] == results(folder)[-1]["evaluation"]["env_runners"]
    torch.testing.assert_close(
        trainer.agent.weights(), pk.load_agent(folder).weights(), atol=0, rtol=0
    )


def test_the_same_seed_gives_the_same_weights():
    def weights(seed):
        config = SMALL_PPO | {"model": {"custom_model": "my_vision_network"}, "seed": seed}
        with pk.Trainer(experiment("procgen_env_wrapper", **config)) as trainer:
            trainer.step()
            return trainer.agent.weights()

    first = weights(5)
    torch.testing.assert_close(first, weights(5), atol=0, rtol=0)
    assert not torch.equal(first["action_head.weight"], weights(6)["action_head.weight"])


def test_the_learning_rate_falls_with_whichever_budget_is_nearest_its_end():
    def train(stop):
        given = experiment(stop=stop, **SMALL_PPO | {"lr": 1e-3, "lr_final_factor": 0.2})
        with pk.Trainer(given) as trainer:
            while not trainer.done:
                row = trainer.step()
                yield row["learners"]["default_policy"].get("lr"), row["time_total_s"]

    rates = [rate for rate, _ in train({"timesteps_total": 1024, "time_total_s": 600_000})]
    assert rates == pytest.approx([1e-3, 8e-4, 6e-4, 4e-4], rel=1e-3)
    *rows, _ = train({"timesteps_total": 1e12, "time_total_s": 2})
    ends = [end for _, end in rows]
    for (rate, ended), began in zip(rows, [0, *ends], strict=False):
        assert began <= (1 - rate / 1e-3) / 0.8 * 2 <= ended
