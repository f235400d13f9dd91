"""The Python interface, as a researcher calls it."""

import json
import os
import random
import signal
import sys
import threading

import numpy as np
import pytest
import torch
from corridor import Corridor
from helpers import SMALL_PPO, experiment, results, run, write_experiments
from torch import nn

import procgen_kit as pk
from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import Callbacks, InputError, Options
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import RunError


def small(steps=1024, **config):
    return experiment(stop={"timesteps_total": steps}, **SMALL_PPO | config)


def weights(trainer):
    return {name: value.clone() for name, value in trainer.algorithm.policy.state_dict().items()}


def assert_same(first, second):
    torch.testing.assert_close(first, second, atol=0, rtol=0)


class TinyNet(nn.Linear):
    def __init__(self, observation_space, width=3):
        super().__init__(observation_space.shape[0], width)


class LoudPPO(PPO):
    def learn(self, batch):
        return super().learn(batch) | {"envs": batch.rewards.shape[1]}


def test_a_script_trains_saves_loads_and_evaluates_without_ray(tmp_path):
    write_experiments(tmp_path, mine=small())
    script = """
import sys, procgen_kit as pk
with pk.Trainer("experiment.yaml", overrides={"config.lr": 1e-3}, seed=0) as trainer:
    assert trainer.step()["learners"]["default_policy"]["lr"] == 1e-3
    assert trainer.train()["timesteps_total"] == 1024
    path = trainer.save("saved")
assert len(pk.evaluate(pk.load_agent(path), episodes=3, seed=1).episodes) == 3
assert "ray" not in sys.modules
"""
    run([sys.executable, "-c", script], cwd=tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["experiment.yaml", "saved"]


def test_objects_serve_as_names_do(tmp_path):
    model = {"custom_model": TinyNet, "custom_model_config": {"width": 5}}
    config = small(2048, model=model, env_config={"length": 3}, lr=0.1)["config"]
    given = {"env": Corridor, "run": LoudPPO, "stop": {"timesteps_total": 2048}, "config": config}
    with pk.Trainer(given, seed=0) as trainer:
        result = trainer.train()
        path = trainer.save(tmp_path)
    assert result["learners"]["default_policy"]["envs"] == 8
    assert result["episode_len_mean"] == 3
    agent = pk.load_agent(path)
    assert agent.inspect(np.zeros((2, 1))).features.shape == (2, 5)
    assert pk.evaluate(agent, 4, deterministic=True).mean_return == 3


def test_a_factorys_annotation_validates_its_options():
    class CorridorOptions(Options):
        length: int = 7

    def make(options: CorridorOptions):
        return Corridor(options.length)

    assert pk.Trainer(small() | {"env": make}).step()["episode_len_mean"] == 7
    with pytest.raises(InputError, match="Did you mean 'length'"):
        pk.Trainer(small(env_config={"lenght": 1}) | {"env": make})


def test_two_trainers_do_not_disturb_each_other_or_the_caller():
    def make(length, seed):
        given = small(evaluation_interval=1) | {"env": lambda: Corridor(length)}
        return pk.Trainer(given, seed=seed)

    alone = make(4, 1)
    alone.train()
    callers = random.getstate(), torch.get_rng_state()
    first, second = make(4, 1), make(2, 2)
    while not first.done:
        lengths = [each.step()["evaluation"]["episode_len_mean"] for each in (first, second)]
        assert lengths == [4, 2]
    assert_same(weights(first), weights(alone))
    assert random.getstate() == callers[0]
    assert_same(torch.get_rng_state(), callers[1])


def test_a_restored_trainer_goes_on_with_its_counters_and_optimiser(tmp_path):
    with pk.Trainer(small(512), seed=0) as trainer:
        trainer.train()
        path = trainer.save(tmp_path)
    with pytest.raises(RunError, match="reached its `stop`"):
        pk.Trainer.restore(path).step()
    again = pk.Trainer.restore(path, overrides={"stop.timesteps_total": 768})
    assert_same(weights(again), weights(trainer))
    assert_same(again.algorithm.optimizer.state_dict(), trainer.algorithm.optimizer.state_dict())
    result = again.train()
    assert (result["training_iteration"], result["timesteps_total"]) == (3, 768)


def test_saving_twice_overwrites_nothing_and_the_newest_loads(tmp_path):
    paths = []
    for steps in (512, 256):
        with pk.Trainer(small(steps)) as trainer:
            trainer.train()
            paths.append(trainer.save(tmp_path))
    assert all(path.is_dir() for path in paths)
    assert_same(pk.load_agent(tmp_path).weights(), weights(trainer))


def test_a_run_directory_is_checkpointed_on_close_and_resumed(tmp_path):
    with pk.Trainer(small(), local_dir=tmp_path) as trainer:
        first = trainer.step()
    assert results(tmp_path) == [first]
    for _ in range(2):  # The second time it has finished.
        with pk.Trainer(small(), local_dir=tmp_path, resume=True) as again:
            assert again.run_dir == trainer.run_dir
            assert again.train()["timesteps_total"] == 1024
    assert [row["timesteps_total"] for row in results(tmp_path)] == [256, 512, 768, 1024]


def test_ctrl_c_checkpoints_and_then_raises_and_training_can_go_on(tmp_path):
    class Interrupting(Callbacks):
        def on_train_result(self, *, result, **kwargs):
            if result["training_iteration"] == 2:
                os.kill(os.getpid(), signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pk.Trainer(small(), local_dir=tmp_path, callbacks=Interrupting()) as trainer:
            with pytest.raises(KeyboardInterrupt):
                trainer.train()
            assert (trainer.run_dir / "checkpoint_000002").is_dir()
            trainer.train()
    finally:
        signal.signal(signal.SIGINT, previous)
    reasons = [row["stop_reason"] for row in results(tmp_path)]
    assert reasons == [None, "interrupted", None, "timesteps_total"]


def test_a_trainer_works_in_a_thread():
    done = []
    thread = threading.Thread(target=lambda: done.append(pk.Trainer(small(256)).train()))
    thread.start()
    thread.join()
    assert done[0]["timesteps_total"] == 256


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (small(num_env_runners=2), "num_env_runners is not 0, which needs Ray"),
        (small(num_learners=2), "num_learners is not 0"),
        (small() | {"scheduler": "asha"}, "scheduler is set"),
        (small(lr={"grid_search": [0.1, 0.2]}), "one trial, but this describes 2"),
        (small() | {"env": Corridor()}, "instance of Corridor"),
        (small(lr=print), "cannot be stored"),
    ],
)
def test_what_a_trainer_cannot_run_is_refused_by_name(given, message):
    with pytest.raises(InputError, match=message):
        pk.Trainer(given)


def test_an_agent_acts_in_its_env_and_shows_what_it_computes():
    options = {"env_name": "coinrun", "num_levels": 2, "num_frames": 2}
    agent = pk.Trainer(experiment("stacked_procgen_env", env_config=options)).agent
    env = agent.make_env(3, seed=0)
    observations, info = env.reset()
    assert info["level_seed"].min() > 1
    seen = agent.inspect(observations)
    assert (seen.probabilities.shape, seen.values.shape) == ((3, 15), (3,))
    np.testing.assert_allclose(seen.probabilities.sum(1), 1, rtol=1e-5)
    actions = agent.act(observations, deterministic=True)
    assert actions.tolist() == seen.probabilities.argmax(1).tolist()
    assert env.step(actions)[0] in env.observation_space
    with pytest.raises(InputError, match="should be a batch"):
        agent.act(observations[0])
    with pytest.raises(InputError, match="should be uint8"):
        agent.act(observations / 255)


def test_an_agents_env_resets_in_the_step_that_ends_an_episode():
    env = pk.Trainer(small(env_config={"length": 1}) | {"env": Corridor}).agent.make_env(2)
    env.reset()
    observations, rewards, terminated, _, info = env.step([0, 1])
    assert (observations.tolist(), rewards.tolist()) == ([[0], [0]], [0, 1])
    assert terminated.all()
    assert [last.tolist() for last in info["final_obs"]] == [[1], [1]]


def test_an_agent_clears_its_memory_where_an_episode_starts():
    agent = pk.Trainer(small(model={"use_lstm": True, "lstm_cell_size": 4}), seed=0).agent
    observations = np.ones((2, 4), np.float32)
    fresh = agent.inspect(observations).values
    agent.act(observations)
    agent.act(observations, episode_start=[True, False])
    later = agent.inspect(observations, episode_start=[False, True]).values
    assert later[1] == fresh[1]
    assert later[0] != fresh[0]
    assert len(set(agent.inspect(observations).values)) == 2


def test_a_q_learner_shows_its_action_values():
    agent = pk.Trainer(experiment(run="DQN")).agent
    observations = np.random.default_rng(0).normal(size=(9, 4))
    seen = agent.inspect(observations)
    assert agent.act(observations).tolist() == seen.action_values.argmax(1).tolist()
    assert seen.values.tolist() == seen.action_values.max(1).tolist()


def test_evaluate_scores_as_rollout_does(tmp_path, cli):
    path = pk.Trainer(experiment("procgen_env_wrapper", "RandomPolicy")).save(tmp_path)
    cli("rollout", path, "--episodes", 2, "--seed", 3, "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    evaluation = pk.evaluate(pk.load_agent(path), 2, seed=3)
    for key in ("episodes", "mean_return", "normalized_return", "seed"):
        assert getattr(evaluation, key) == scores[key]


def test_callbacks_have_the_trainer_in_hand_and_do_not_change_training(tmp_path):
    calls = []

    class Watching(Callbacks):
        def on_training_start(self, *, trainer, **kwargs):
            calls.append("start")
            np.save(trainer.run_dir / "actions.npy", trainer.agent.act(np.zeros((3, 4))))

        def on_evaluation(self, *, trainer, result, **kwargs):
            calls.append(("evaluation", result["training_iteration"]))
            pk.evaluate(trainer.agent, 1)
            trainer.save(tmp_path / "mine")
            if result["training_iteration"] == 4:
                trainer.request_stop()

        def on_checkpoint(self, *, trainer, path, **kwargs):
            calls.append(path.relative_to(trainer.run_dir).name)

        def on_training_end(self, *, trainer, result, **kwargs):
            calls.append(("end", result["stop_reason"]))

    given = small(2048, evaluation_interval=2, seed=0) | {"checkpoint_freq": 3}
    with pk.Trainer(given, local_dir=tmp_path / "runs", callbacks=Watching()) as trainer:
        trainer.train()
    assert calls == [
        *("start", ("evaluation", 2), "checkpoint_000003", ("evaluation", 4)),
        *("checkpoint_000004", ("end", "on_train_result")),
    ]
    assert (trainer.run_dir / "actions.npy").exists()
    unwatched = pk.Trainer(small(seed=0))
    unwatched.train()
    assert_same(weights(trainer), weights(unwatched))
    saved = Checkpoint.open(tmp_path / "mine/checkpoint_000004")
    assert saved.description.result["timesteps_total"] == 1024


def test_a_checkpoint_is_loaded_with_its_own_objects_and_never_with_namesakes(tmp_path):
    def make(length, **options):
        return pk.Trainer(
            small(evaluation_interval=1) | {"env": lambda: Corridor(length)}, **options
        )

    def length_of(path, **options):
        return pk.evaluate(pk.load_agent(path, **options), 1).episodes[0]["length"]

    class Loading(Callbacks):
        def on_training_start(self, **kwargs):
            pk.load_agent(path)

    path = make(4).save(tmp_path / "saved")
    restored = pk.Trainer.restore(path)
    with make(2, local_dir=tmp_path / "runs", callbacks=Loading()) as other:
        assert other.step()["episode_len_mean"] == 2
    assert restored.step()["episode_len_mean"] == 4
    assert (length_of(other.run_dir), length_of(path)) == (2, 4)
    moved = path.rename(tmp_path / "from_another_process")
    for load in (pk.load_agent, pk.Trainer.restore):
        with pytest.raises(InputError, match="pass it again in `overrides`"):
            load(moved)
    assert length_of(moved, overrides={"env": lambda: Corridor(3)}) == 3


def test_a_required_argument_is_given_its_option():
    def annotated(length: int):
        return Corridor(length)

    model = {"custom_model": lambda space, width: TinyNet(space, width)}
    given = small(env_config={"length": 3}, model=model | {"custom_model_config": {"width": 5}})
    trainer = pk.Trainer(given | {"env": lambda length: Corridor(length)}, seed=np.int64(3))
    assert trainer.step()["episode_len_mean"] == 3
    assert trainer.agent.inspect(np.zeros((1, 1))).features.shape == (1, 5)
    with pytest.raises(InputError, match=r"missing .* 'length'"):
        pk.Trainer(small() | {"env": annotated})


def test_callbacks_that_would_never_be_called_are_refused():
    class Misspelled(Callbacks):
        def on_train_results(self, **kwargs): ...

    with pytest.raises(InputError, match="Did you mean 'on_train_result'"):
        pk.Trainer(small(), callbacks=Misspelled())
    with pytest.raises(InputError, match="should be one instance"):
        pk.Trainer(small(), callbacks=Callbacks)


def test_a_closed_trainer_writes_no_more_to_its_run_directory(tmp_path):
    with pk.Trainer(small(), local_dir=tmp_path) as trainer:
        trainer.step()
    for method in (trainer.step, trainer.train, trainer.checkpoint):
        with pytest.raises(RunError, match="is closed"):
            method()
    trainer.close()
    assert len(results(tmp_path)) == 1


def test_ctrl_c_in_a_single_step_checkpoints_too(tmp_path):
    class Interrupted(PPO):
        def learn(self, batch):
            if self.timesteps >= 256:
                os.kill(os.getpid(), signal.SIGINT)
            return super().learn(batch)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pk.Trainer(small() | {"run": Interrupted}, local_dir=tmp_path) as trainer:
            trainer.step()
            with pytest.raises(KeyboardInterrupt):
                trainer.step()
            assert (trainer.run_dir / "checkpoint_000002").is_dir()
    finally:
        signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("goes_on", [True, False])
def test_closing_checkpoints_unless_the_last_update_failed(tmp_path, goes_on):
    failures = []

    class Failing(PPO):
        def learn(self, batch):
            if failures:
                raise failures.pop()
            return super().learn(batch)

    (tmp_path / "file").touch()
    with pk.Trainer(small() | {"run": Failing}, local_dir=tmp_path / "runs") as trainer:
        trainer.step()
        failures.append(ZeroDivisionError())
        with pytest.raises(ZeroDivisionError):
            trainer.step()
        assert "ZeroDivisionError" in (trainer.run_dir / "error.txt").read_text()
        if goes_on:
            trainer.step()
            with pytest.raises((InputError, RunError), match="file"):
                trainer.save(tmp_path / "file")
    assert len(list(trainer.run_dir.glob("checkpoint_*"))) == goes_on
    assert (trainer.run_dir / "error.txt").exists() != goes_on


def test_the_best_weights_are_kept_when_they_come_after_the_last_checkpoint(tmp_path):
    given = small(768, evaluation_interval=3) | {"checkpoint_freq": 2, "checkpoint_at_end": False}
    with pk.Trainer(given, local_dir=tmp_path) as trainer:
        trainer.train()
    assert_same(pk.load_agent(tmp_path, best=True).weights(), weights(trainer))


def test_an_agent_says_so_when_it_is_given_all_that_reset_returns():
    agent = pk.Trainer(small()).agent
    with pytest.raises(InputError, match="Pass its first item"):
        agent.act(agent.make_env(2).reset())


@pytest.mark.parametrize("run", ["SQN", "ACER", "OffPolicyPPO"])
def test_a_stochastic_policy_shows_the_probabilities_that_it_acts_by(run):
    agent = pk.Trainer(experiment(run=run)).agent
    observations = np.random.default_rng(0).normal(size=(9, 4))
    chosen = agent.act(observations, deterministic=True)
    assert chosen.tolist() == agent.inspect(observations).probabilities.argmax(1).tolist()
