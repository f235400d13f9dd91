"""`run: rllib/<Name>`."""

import pytest
import yaml
from helpers import experiment, kit, make_trial, newest_checkpoint, results, write_experiments

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import InputError
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine
from procgen_kit.rllib.job import Job
from procgen_kit.rllib.stock_config import stock_config
from procgen_kit.runs.preflight import prepare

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
        ("CQL", {"input": "data", "lagrangian": True}, "rllib/CQL"),
    ],
)
def test_faults_are_refused_before_ray_starts(run, config, message):
    with pytest.raises(InputError, match=message):
        prepare([make_trial(run=run, **config)], Machine(2, 0))


@pytest.mark.parametrize("run", ["APPO", "MARWIL", "IQL", "DreamerV3"])
def test_names_that_only_rllib_has_need_no_prefix(run):
    assert make_trial(run=run).algorithm.rllib_class.__name__ == run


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
            {"time_total_s": 25},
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


@pytest.mark.parametrize("name", ["ppo", "appo", "dqn", "memory"])
def test_trains_with_our_result_keys_and_rolls_out(trained, name):
    last = results(trained[0] / name)[-1]
    assert last["timesteps_total"] >= 300
    assert last["episode_reward_mean"] == last["env_runners"]["episode_return_mean"] is not None
    checkpoint = Checkpoint.open(newest_checkpoint(trained[0] / name))
    rollout = Rollout.of(checkpoint, {}, 2, 0)
    outcomes = list(rollout.play())
    assert [outcome.level_seed is None for outcome in outcomes] == [name == "memory"] * 2
    assert any("model.layers" in key for key in checkpoint.weights()) == (name != "memory")


def test_the_time_limit_ends_a_long_iteration(trained):
    (row,) = results(trained[0] / "timed")
    assert (row["stop_reason"], row["time_total_s"] < 25) == ("time_total_s", True)
    assert Checkpoint.open(newest_checkpoint(trained[0] / "timed")).snapshot().state["rllib"]


def test_the_output_is_the_kits_own(trained):
    assert all(line.startswith("Note: ") for line in trained[2].stderr.splitlines()), trained[
        2
    ].stderr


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
