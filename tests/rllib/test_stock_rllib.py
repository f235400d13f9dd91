"""`run: rllib/<Name>`."""

import pickle
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet
import pytest
import yaml
from helpers import (
    DATA,
    experiment,
    kit,
    make_trial,
    newest_checkpoint,
    results,
    write,
    write_experiments,
)
from ray.rllib.connectors.env_to_module import MeanStdFilter
from ray.rllib.utils.compression import pack
from ray.rllib.utils.replay_buffers import PrioritizedEpisodeReplayBuffer
from ray.rllib.utils.serialization import _serialize_ndarray
from untrusted import Touch, write_module

from procgen_kit.checkpoints import safe_pickle
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine
from procgen_kit.loading.stored import stored_trial
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_algorithm import StockRun, env_to_module
from procgen_kit.rllib.stock_config import stock_config
from procgen_kit.rllib.stock_rollout import local_runner
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.training.preflight import prepare

OURS = {
    "env_config": {"env_name": "bossfight"},
    "model": {"custom_model": "my_vision_network", "custom_model_config": {"channels": 2}},
    "num_envs_per_env_runner": 2,
}


def rllib_config(trial):
    return stock_config(Job(trial.name, trial.to_dict(), "."))


def test_options_reach_rllib_and_the_rest_keep_its_defaults():
    config = rllib_config(
        make_trial(run="rllib/PPO", num_sgd_iter=2, use_kl_loss=False, **{"lambda": 0.5})
    )
    assert (config.num_epochs, config.use_kl_loss, config.lambda_) == (2, False, 0.5)
    assert (config.minibatch_size, config.num_env_runners) == (128, 2)
    config = rllib_config(make_trial(run="rllib/DQN", replay_buffer_config={"capacity": 99}))
    assert (config.replay_buffer_config["capacity"], config.train_batch_size) == (99, 32)
    assert "alpha" in config.replay_buffer_config


@pytest.mark.parametrize(
    ("run", "config", "message"),
    [
        ("rllib/PP0", {}, "RLlib has no algorithm"),
        ("rllib/PPO", {"use_kl_los": True}, "Did you mean 'use_kl_loss'"),
        ("rllib/PPO", {"model": {"use_lstn": True}}, "Did you mean 'use_lstm'"),
        ("rllib/PPO", {"normalize_rewards": True}, "unknown key"),
        ("rllib/PPO", {"clip_param": "wide"}, "clip_param"),
        ("rllib/PPO", {"minibatch_size": 10**6}, "RLlib refuses it"),
        ("rllib/DQN", {"replay_buffer_config": {"capacty": 5}}, "Did you mean 'capacity'"),
        ("CQL", {"input": "data", "lagrangian": True}, "config.lagrangian: unknown key"),
    ],
)
def test_faults_are_refused_before_ray_starts(run, config, message):
    with pytest.raises(InputError, match=message):
        prepare([make_trial(run=run, **config)], Machine(2, 0))


@pytest.mark.parametrize("run", ["APPO", "MARWIL", "IQL", "DreamerV3"])
def test_names_that_only_rllib_has_need_no_prefix(run):
    assert make_trial(run=run).algorithm.rllib_class.__name__ == run


@pytest.mark.parametrize(
    "buffer",
    [
        {"type": "os.system", "_args": ["true"]},
        {"type": "sent.helper.Buffer"},
        {"type": "{type: os.getcwd}"},
        {"type": "sent/buffer.yaml"},
        {"type": "MultiAgentReplayBuffer", "underlying_buffer_config": {"type": "os.getcwd"}},
    ],
)
def test_a_stored_experiment_can_name_no_callable(buffer, workspace):
    write_module(workspace / "sent/helper.py", workspace / "ran")
    stored = Checkpoint.open(DATA / "states_1/rllib_dqn").description.experiment
    stored["config"]["replay_buffer_config"] = buffer
    with pytest.raises(InputError, match=r"config\.replay_buffer_config\S*\.type"):
        stored_trial("sent", stored)
    assert not (workspace / "ran").exists()


@pytest.mark.parametrize("name", ["EpisodeReplayBuffer", "algorithms.mine.Mine"])
def test_it_can_name_rllibs_replay_buffers_and_the_users(name, workspace):
    text = "from ray.rllib.utils.replay_buffers import EpisodeReplayBuffer as Mine"
    write(workspace / "algorithms/mine.py", text)
    trial = make_trial(run="rllib/DQN", replay_buffer_config={"type": name})
    config = stock_config(Job(trial.name, trial.to_dict(), str(workspace)))
    assert config.replay_buffer_config["type"] == name


def load_without_ray(checkpoint, snapshot):
    """Load a snapshot into RLlib's own env runner and replay buffer."""
    runner = local_runner(stored_trial("a", checkpoint.description.experiment))
    run = SimpleNamespace(
        runner=runner,
        env_runner_group=[runner],
        set_state=lambda state: runner.set_state(state["env_runner"]),
        local_replay_buffer=PrioritizedEpisodeReplayBuffer(64),
        learner_group=SimpleNamespace(foreach_learner=lambda *_, **__: None),
        _episodes=EpisodeWindow(10),
    )
    StockRun.load_snapshot(run, snapshot)
    return run


def test_release_1s_filter_and_replay_buffer_are_restored():
    checkpoint = Checkpoint.open(DATA / "states_1/rllib_dqn")
    run = load_without_ray(checkpoint, checkpoint.snapshot())
    assert run.local_replay_buffer.get_num_timesteps() == 60
    (connector,) = env_to_module(run.runner)[MeanStdFilter]
    mean = checkpoint.weights()["observation_filter.mean_array"]
    np.testing.assert_array_equal(connector._filters[None].running_stats.mean_array, mean)


def test_rollout_plays_under_the_stored_filter_and_leaves_it_as_it_is():
    checkpoint = Checkpoint.open(DATA / "states_1/rllib_dqn")
    rollout = Rollout.of(checkpoint, {}, 2, 0)
    assert len(list(rollout.play())) == 2
    (connector,) = env_to_module(rollout._play.__self__.runner)[MeanStdFilter]
    statistics = connector._filters[None].running_stats
    for name in ("num_pushes", "mean_array", "sum_sq_diff_array"):
        stored = checkpoint.weights()[f"observation_filter.{name}"]
        np.testing.assert_array_equal(getattr(statistics, name), stored)


@pytest.mark.parametrize("place", ["state", "filter", "buffer"])
def test_rllibs_state_runs_no_code(place, tmp_path):
    checkpoint = Checkpoint.open(DATA / "states_1/rllib_dqn")
    snapshot, marker = checkpoint.snapshot(), Touch(tmp_path / "ran")
    state, encoded = pickle.loads(snapshot.state["rllib"]), _serialize_ndarray(np.array([marker]))
    if place == "state":
        state["more"] = marker
    elif place == "filter":
        filters = state["env_runner"]["env_to_module_connector"]["MeanStdFilter"]
        filters[None]["running_stats"][0]["mean_array"] = encoded
    else:
        box = {"space": "box", "low": encoded, "high": encoded, "shape": (1,), "dtype": "<f4"}
        snapshot.buffers["replay"]["episodes"][0]["_observation_space"] = box
    snapshot.state["rllib"] = pickle.dumps(state)
    with pytest.raises(InputError, match="not plain data"):
        load_without_ray(checkpoint, snapshot)
    assert not marker.file.exists()


def test_offline_data_runs_no_code(tmp_path):
    trial = make_trial(run="rllib/BC", input=str(tmp_path), dataset_num_iters_per_learner=1)
    config, module = rllib_config(trial), local_runner(trial).module
    spaces = config.observation_space, config.action_space
    spec = config.get_multi_rl_module_spec(spaces={"default_policy": spaces})
    reader = config.prelearner_class(
        config=config,
        spaces=spaces,
        module_spec=spec,
        module_state={"default_policy": module.get_state()},
    )

    def read(observation):
        seen = np.array([pack(observation)])
        columns = {"obs": seen, "new_obs": seen, "actions": np.ones(1, int), "rewards": np.ones(1)}
        ends = {"terminateds": np.ones(1, bool), "truncateds": np.zeros(1, bool)}
        return reader(columns | ends | {"eps_id": np.array(["a"])})

    assert read(np.arange(4, dtype=np.float32))["default_policy/obs"].tolist() == [[0, 1, 2, 3]]
    with pytest.raises(InputError, match="not plain data"):
        read(Touch(tmp_path / "ran"))
    assert not (tmp_path / "ran").exists()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder, stop = tmp_path_factory.mktemp("stock"), {"timesteps_total": 300}
    local = {"num_env_runners": 0, "train_batch_size_per_learner": 100}
    file = write_experiments(
        folder,
        ppo=experiment(
            "procgen_env_wrapper",
            "rllib/PPO",
            stop,
            **OURS,
            **local,
            minibatch_size=50,
            num_epochs=1,
        ),
        appo=experiment(
            "procgen_env_wrapper", "APPO", stop, **OURS, **local, min_time_s_per_iteration=2
        ),
        dqn=experiment(
            "procgen_env_wrapper",
            "rllib/DQN",
            stop,
            **OURS,
            rollout_fragment_length=20,
            min_sample_timesteps_per_iteration=150,
            num_steps_sampled_before_learning_starts=50,
        ),
        timed=experiment(
            "CartPole-v1",
            "rllib/PPO",
            {"time_total_s": 8},
            **local,
            minibatch_size=50,
            num_epochs=10**6,
        ),
        memory=experiment(
            "CartPole-v1",
            "rllib/PPO",
            stop,
            **local | {"num_env_runners": 1},
            minibatch_size=50,
            num_epochs=2,
            kl_target=1e-9,
            observation_filter="MeanStdFilter",
            model={"use_lstm": True, "fcnet_hiddens": [8], "lstm_cell_size": 8},
        ),
    )
    return folder, file, kit("train", "-f", file, "--local-dir", folder)


@pytest.mark.ray
@pytest.mark.parametrize("name", ["ppo", "appo", "dqn", "memory"])
def test_trains_with_our_result_keys_and_rolls_out(trained, name):
    last = results(trained[0] / name)[-1]
    assert last["timesteps_total"] >= 300
    assert last["episode_reward_mean"] == last["env_runners"]["episode_return_mean"] is not None
    checkpoint = Checkpoint.open(newest_checkpoint(trained[0] / name))
    assert safe_pickle.loads(checkpoint.snapshot().state["rllib"])["learner_group"]
    rollout = Rollout.of(checkpoint, {}, 2, 0)
    outcomes = list(rollout.play())
    assert [outcome.level_seed is None for outcome in outcomes] == [name == "memory"] * 2
    assert any("model.layers" in key for key in checkpoint.weights()) == (name != "memory")


@pytest.mark.ray
def test_the_time_limit_ends_a_long_iteration(trained):
    (row,) = results(trained[0] / "timed")
    assert (row["stop_reason"], row["time_total_s"] < 8) == ("time_total_s", True)
    assert Checkpoint.open(newest_checkpoint(trained[0] / "timed")).snapshot().state["rllib"]


@pytest.mark.ray
def test_the_output_is_the_kits_own(trained):
    assert all(line.startswith("Note: ") for line in trained[2].stderr.splitlines()), trained[
        2
    ].stderr


@pytest.mark.ray
@pytest.mark.slow
def test_an_offline_algorithm_resumes(tmp_path):
    seen = [pack(np.full(4, row, np.float32)) for row in range(64)]
    columns = {"obs": seen, "new_obs": seen, "actions": [0, 1] * 32, "rewards": [1.0] * 64}
    columns |= {"terminateds": [True] * 64, "truncateds": [False] * 64, "eps_id": seen}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "data.parquet")
    config = {"input": str(tmp_path / "data.parquet"), "train_batch_size_per_learner": 16}
    config |= {"dataset_num_iters_per_learner": 1, "map_batches_kwargs": {"concurrency": 1}}
    file = write_experiments(tmp_path, marwil=experiment(run="MARWIL", **config))
    for steps in (1, 2):
        stop = f"stop.training_iteration={steps}"
        kit("train", "-f", file, "--local-dir", tmp_path, "--resume", "--set", stop)
    state = safe_pickle.loads(
        Checkpoint.open(newest_checkpoint(tmp_path)).snapshot().state["rllib"]
    )
    (optimizer,) = state["learner_group"]["learner"]["optimizer"].values()
    assert optimizer["state"]["state"][0]["step"] == 2


@pytest.mark.ray
@pytest.mark.slow
def test_resumes_with_its_replay_buffer_and_adapted_coefficient(trained):
    folder, file, _ = trained
    experiments = yaml.safe_load(file.read_text())
    file = write_experiments(folder, dqn=experiments["dqn"], memory=experiments["memory"])

    def snapshot(name):
        return Checkpoint.open(newest_checkpoint(folder / name)).snapshot()

    stored, coefficient = snapshot("dqn").buffers["replay"], snapshot("memory").state["adapted"]
    kit("train", "-f", file, "--local-dir", folder, "--resume", "--set", "stop.timesteps_total=450")
    assert snapshot("dqn").buffers["replay"]["_num_timesteps"] > stored["_num_timesteps"] >= 300
    key = "curr_kl_coeffs_per_module"
    assert snapshot("memory").state["adapted"][key] > 1.4 * coefficient[key] > 0.28
    steps = [row["timesteps_total"] for row in results(folder / "memory")]
    assert steps == sorted(set(steps))
