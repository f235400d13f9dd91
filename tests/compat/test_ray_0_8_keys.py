"""Every key of Ray 0.8.5's default configs is translated, inert or refused with advice."""

import copy

import numpy as np
import pytest
from helpers import make_trial

from procgen_kit.errors import InputError
from procgen_kit.plugins.env_lookup import find_env

INERT, REFUSED = "inert", "refused"
SAME = "the key and its value are kept"
ATARI = "BreakoutNoFrameskip-v4"
SCHEDULE = [[0, 0.1], [9, 0.0]]
OWN = "model.custom_model_config."
BUFFER = "replay_buffer_config."

# key: (Ray 0.8.5's default, another value, what becomes of that value).
# The outcome is SAME, INERT, REFUSED, today's name of the key, or the settings that result.
COMMON = {
    "num_workers": (2, 3, "num_env_runners"),
    "num_envs_per_worker": (1, 2, "num_envs_per_env_runner"),
    "rollout_fragment_length": (200, 100, SAME),
    "sample_batch_size": (-1, 100, "rollout_fragment_length"),
    "batch_mode": ("truncate_episodes", "complete_episodes", SAME),
    "num_gpus": (0, 0.5, "num_gpus_per_learner"),
    "train_batch_size": (200, 400, SAME),
    "model": ({}, {"use_lstm": True}, {"model.use_lstm": True}),
    "optimizer": ({}, {"grads_per_step": 5}, REFUSED),
    "gamma": (0.99, 0.9, SAME),
    "horizon": (None, 50, SAME),
    "soft_horizon": (False, True, REFUSED),
    "no_done_at_end": (False, True, REFUSED),
    "env_config": ({}, {"max_episode_steps": 9}, SAME),
    "env": (None, "CartPole-v1", {}),
    "normalize_actions": (False, False, SAME),
    "clip_rewards": (None, True, SAME),
    "clip_actions": (True, False, SAME),
    "preprocessor_pref": ("deepmind", "rllib", INERT),
    "lr": (0.0001, 0.1, SAME),
    "monitor": (False, True, REFUSED),
    "log_level": ("WARN", "DEBUG", INERT),
    "callbacks": ({"on_episode_end": None}, "my.Callbacks", REFUSED),  # A class has no YAML form.
    "ignore_worker_failures": (False, True, INERT),
    "log_sys_usage": (True, False, INERT),
    "use_pytorch": (False, True, INERT),
    "eager": (False, True, INERT),
    "eager_tracing": (False, True, INERT),
    "no_eager_on_workers": (False, True, INERT),
    "explore": (True, False, SAME),
    "exploration_config": ({"type": "StochasticSampling"}, {"type": "Random"}, REFUSED),
    "evaluation_interval": (None, 2, SAME),
    "evaluation_num_episodes": (10, 3, "evaluation_duration"),
    "in_evaluation": (False, True, REFUSED),
    "evaluation_config": ({}, {"explore": False}, SAME),
    "evaluation_num_workers": (0, 1, INERT),
    "custom_eval_function": (None, "my.function", REFUSED),
    "use_exec_api": (False, True, INERT),
    "sample_async": (False, True, INERT),
    "observation_filter": (
        "NoFilter",
        "ConcurrentMeanStdFilter",
        {"observation_filter": "MeanStdFilter"},
    ),
    "synchronize_filters": (True, False, INERT),
    "tf_session_args": ({"intra_op_parallelism_threads": 2}, {"device_count": {"CPU": 2}}, INERT),
    "local_tf_session_args": ({"intra_op_parallelism_threads": 8}, {}, INERT),
    "compress_observations": (False, True, INERT),
    "collect_metrics_timeout": (180, 1, INERT),
    "metrics_smoothing_episodes": (100, 5, "metrics_num_episodes_for_smoothing"),
    "remote_worker_envs": (False, True, INERT),
    "remote_env_batch_wait_ms": (0, 5, INERT),
    "min_iter_time_s": (0, 5, "min_time_s_per_iteration"),
    "timesteps_per_iteration": (0, 5, "min_sample_timesteps_per_iteration"),
    "seed": (None, 5, SAME),
    "extra_python_environs_for_driver": ({}, {"A": "1"}, REFUSED),
    "extra_python_environs_for_worker": ({}, {"A": "1"}, REFUSED),
    "num_cpus_per_worker": (1, 0, "num_cpus_per_env_runner"),
    "num_gpus_per_worker": (0, 0.1, "num_gpus_per_env_runner"),
    "custom_resources_per_worker": ({}, {"a": 1}, REFUSED),
    "num_cpus_for_driver": (1, 2, "num_cpus_for_main_process"),
    "memory": (0, 5, INERT),
    "object_store_memory": (0, 5, INERT),
    "memory_per_worker": (0, 5, INERT),
    "object_store_memory_per_worker": (0, 5, INERT),
    "input": ("sampler", "data", REFUSED),
    "input_evaluation": (["is", "wis"], [], INERT),
    "postprocess_inputs": (False, True, INERT),
    "shuffle_buffer_size": (0, 5, INERT),
    "output": (None, "logdir", REFUSED),
    "output_compress_columns": (["obs", "new_obs"], [], INERT),
    "output_max_file_size": (64 * 1024 * 1024, 5, INERT),
    "multiagent": (
        {"policies": {}, "policy_mapping_fn": None, "policies_to_train": None},
        {"policies_to_train": ["a"]},
        REFUSED,
    ),
}
MODEL = {
    "conv_filters": (None, [[4, 3, 1]], OWN + "conv_filters"),
    "conv_activation": ("relu", "tanh", OWN + "conv_activation"),
    "fcnet_activation": ("tanh", "relu", OWN + "fcnet_activation"),
    "fcnet_hiddens": ([256, 256], [5], OWN + "fcnet_hiddens"),
    "free_log_std": (False, True, INERT),
    "no_final_linear": (False, True, REFUSED),
    "vf_share_layers": (True, False, "model.vf_share_layers"),
    "use_lstm": (False, True, "model.use_lstm"),
    "max_seq_len": (20, 5, INERT),
    "lstm_cell_size": (256, 5, INERT),
    "lstm_use_prev_action_reward": (False, True, INERT),
    "state_shape": (None, [5], INERT),
    "framestack": (True, False, INERT),
    "dim": (84, 42, INERT),
    "grayscale": (False, True, INERT),
    "zero_mean": (True, False, INERT),
    "custom_model": (None, "mlp", "model.custom_model"),
    "custom_action_dist": (None, "mine", REFUSED),
    "custom_options": ({}, {"fcnet_hiddens": [5]}, "model.custom_model_config"),
    "custom_preprocessor": (None, "MyPreprocessor", "preprocessor"),
}
PPO = {
    "use_critic": (True, False, REFUSED),
    "use_gae": (True, False, REFUSED),
    "lambda": (1.0, 0.9, SAME),
    "kl_coeff": (0.2, 0.1, SAME),
    "train_batch_size": (4000, 400, SAME),
    "sgd_minibatch_size": (128, 5, "minibatch_size"),
    "shuffle_sequences": (True, False, REFUSED),
    "num_sgd_iter": (30, 5, "num_epochs"),
    "lr": (5e-5, 0.1, SAME),
    "lr_schedule": (None, SCHEDULE, "lr"),
    "vf_share_layers": (False, True, "model.vf_share_layers"),
    "vf_loss_coeff": (1.0, 0.1, SAME),
    "entropy_coeff": (0.0, 0.1, SAME),
    "entropy_coeff_schedule": (None, SCHEDULE, "entropy_coeff"),
    "clip_param": (0.3, 0.1, SAME),
    "vf_clip_param": (10.0, 0.1, SAME),
    "grad_clip": (None, 0.1, SAME),
    "kl_target": (0.01, 0.1, SAME),
    "simple_optimizer": (False, True, INERT),
    "_fake_gpus": (False, True, INERT),
}
IMPALA = {
    "vtrace": (True, False, REFUSED),
    "vtrace_clip_rho_threshold": (1.0, 2, SAME),
    "vtrace_clip_pg_rho_threshold": (1.0, 2, SAME),
    "rollout_fragment_length": (50, 25, SAME),
    "train_batch_size": (500, 400, SAME),
    "min_iter_time_s": (10, 5, "min_time_s_per_iteration"),
    "num_gpus": (1, 0.5, "num_gpus_per_learner"),
    "num_data_loader_buffers": (1, 2, INERT),
    "minibatch_buffer_size": (1, 2, REFUSED),
    "num_sgd_iter": (1, 2, "num_epochs"),
    "replay_proportion": (0.0, 0.5, REFUSED),
    "replay_buffer_num_slots": (0, 5, INERT),
    "learner_queue_size": (16, 5, INERT),
    "learner_queue_timeout": (300, 5, INERT),
    "max_sample_requests_in_flight_per_worker": (2, 1, INERT),
    "broadcast_interval": (1, 2, REFUSED),
    "num_aggregation_workers": (0, 1, INERT),
    "grad_clip": (40.0, 5, SAME),
    "opt_type": ("adam", "rmsprop", REFUSED),
    "lr": (0.0005, 0.1, SAME),
    "lr_schedule": (None, SCHEDULE, "lr"),
    "decay": (0.99, 0.9, INERT),
    "momentum": (0.0, 0.9, INERT),
    "epsilon": (0.1, 0.9, INERT),
    "vf_loss_coeff": (0.5, 0.1, SAME),
    "entropy_coeff": (0.01, 0.1, SAME),
    "entropy_coeff_schedule": (None, SCHEDULE, "entropy_coeff"),
    "_fake_sampler": (False, True, REFUSED),
}
APPO = (
    IMPALA
    | {  # This one is RLlib's own, which gets the keys that it still takes.
        "vtrace": (False, True, SAME),
        "use_critic": (True, False, REFUSED),
        "use_gae": (True, False, SAME),
        "lambda": (1.0, 0.9, SAME),
        "clip_param": (0.4, 0.1, SAME),
        "use_kl_loss": (False, True, SAME),
        "kl_coeff": (1.0, 0.1, SAME),
        "kl_target": (0.01, 0.1, SAME),
        "num_gpus": (0, 0.5, "num_gpus_per_learner"),
        "replay_buffer_num_slots": (100, 5, SAME),
        **{
            key: (*IMPALA[key][:2], SAME)
            for key in (
                *("learner_queue_size", "learner_queue_timeout", "broadcast_interval"),
                *("decay", "momentum", "epsilon"),
            )
        },
    }
)
EPSILON = {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10000}
DQN = {
    "num_atoms": (1, 5, SAME),
    "v_min": (-10.0, 0, SAME),
    "v_max": (10.0, 5, SAME),
    "noisy": (False, True, SAME),
    "sigma0": (0.5, 0.1, SAME),
    "dueling": (True, False, SAME),
    "hiddens": ([256], [5], SAME),
    "double_q": (True, False, SAME),
    "n_step": (1, 2, SAME),
    "exploration_config": (
        {"type": "EpsilonGreedy", **EPSILON},
        {"epsilon_timesteps": 5},
        {"epsilon": [[0, 1], [5, 0.02]]},
    ),
    "evaluation_config": ({"explore": False}, {"explore": True}, SAME),
    "timesteps_per_iteration": (1000, 5, "min_sample_timesteps_per_iteration"),
    "target_network_update_freq": (500, 5, SAME),
    "buffer_size": (50000, 5000, BUFFER + "capacity"),
    "prioritized_replay": (True, False, {BUFFER + "type": "uniform"}),
    "prioritized_replay_alpha": (0.6, 0.5, BUFFER + "alpha"),
    "prioritized_replay_beta": (0.4, 0.5, BUFFER + "beta"),
    "final_prioritized_replay_beta": (0.4, 1, {BUFFER + "beta": [[0, 0.4], [20000, 1]]}),
    "prioritized_replay_beta_annealing_timesteps": (
        20000,
        5,
        {BUFFER + "beta": [[0, 0.4], [5, 0.4]]},
    ),
    "prioritized_replay_eps": (1e-6, 0.1, REFUSED),
    "lr": (5e-4, 0.1, SAME),
    "lr_schedule": (None, SCHEDULE, "lr"),
    "adam_epsilon": (1e-8, 0.1, SAME),
    "grad_clip": (40, 5, SAME),
    "learning_starts": (1000, 500, "num_steps_sampled_before_learning_starts"),
    "rollout_fragment_length": (4, 5, SAME),
    "train_batch_size": (32, 5, SAME),
    "num_workers": (0, 1, "num_env_runners"),
    "worker_side_prioritization": (False, True, INERT),
    "min_iter_time_s": (1, 5, "min_time_s_per_iteration"),
    "schedule_max_timesteps": (-1, 5, INERT),
    "exploration_final_eps": (-1, 0.1, {"epsilon": [[0, 1], [10000, 0.1]]}),
    "exploration_fraction": (-1, 0.1, REFUSED),  # Alone, as Ray did.
    "beta_annealing_fraction": (-1, 0.1, REFUSED),
    "per_worker_exploration": (-1, False, {}),
    "softmax_temp": (-1, 0.5, INERT),
    "soft_q": (-1, True, REFUSED),
    "parameter_noise": (-1, True, REFUSED),
    "grad_norm_clipping": (-1, 5, "grad_clip"),
    "use_exec_api": (True, False, INERT),
}
APEX = DQN | {
    "optimizer": (
        {"max_weight_sync_delay": 400, "num_replay_buffer_shards": 4, "debug": False},
        {"num_replay_buffer_shards": 1},
        INERT,
    ),
    "n_step": (3, 2, SAME),
    "num_gpus": (1, 0.5, "num_gpus_per_learner"),
    "num_workers": (32, 1, "num_env_runners"),
    "buffer_size": (2000000, 5000, BUFFER + "capacity"),
    "learning_starts": (50000, 500, "num_steps_sampled_before_learning_starts"),
    "train_batch_size": (512, 5, SAME),
    "rollout_fragment_length": (50, 5, SAME),
    "target_network_update_freq": (500000, 5, SAME),
    "timesteps_per_iteration": (25000, 5, "min_sample_timesteps_per_iteration"),
    "exploration_config": ({"type": "PerWorkerEpsilonGreedy"}, {"final_epsilon": 0.1}, INERT),
    "exploration_final_eps": (-1, 0.1, {"epsilon": 0.4, "epsilon_spread": 7}),
    "per_worker_exploration": (-1, False, {"epsilon_spread": 0}),
    "worker_side_prioritization": (True, False, INERT),
    "min_iter_time_s": (30, 5, "min_time_s_per_iteration"),
}
TABLES = {"PPO": COMMON | PPO, "IMPALA": IMPALA, "APPO": APPO, "DQN": DQN, "APEX": APEX}
REFUSED_DEFAULTS = {"APPO": "vtrace", "APEX": "worker_side_prioritization"}


def defaults(table):
    return copy.deepcopy({key: row[0] for key, row in table.items()})


def assert_settings(trial, expected):
    for path, value in expected.items():
        found = trial.to_dict()["config"]
        for key in path.split("."):
            found = found[key]
        assert found == value, path


def assert_outcome(run, config, key, value, outcome):
    if outcome == REFUSED:
        with pytest.raises(InputError, match=rf"{key}: .*(is not supported\. \w|should be a)"):
            make_trial(run=run, **config)
        return
    trial = make_trial(run=run, top={"config": config})
    inert = "".join(notice for notice in trial.notices if "no effect here" in notice)
    if outcome == INERT:
        assert key in inert
        assert trial.config == make_trial(run=run).config
    elif isinstance(outcome, dict):
        assert_settings(trial, outcome)
    else:
        assert not inert
        assert_settings(trial, {key if outcome == SAME else outcome: value})


@pytest.mark.parametrize("run", TABLES)
def test_each_key_of_a_trainer(run):
    for key, (_, value, outcome) in TABLES[run].items():
        assert_outcome(run, {key: value}, key, value, outcome)


def test_each_key_of_the_model():
    for key, (_, value, outcome) in MODEL.items():
        assert_outcome("PPO", {"model": {key: value}}, key, value, outcome)


@pytest.mark.parametrize("run", TABLES)
def test_a_whole_default_config_loads(run):
    config = defaults(COMMON | TABLES[run]) | {"model": defaults(MODEL)}
    if key := REFUSED_DEFAULTS.get(run):
        with pytest.raises(InputError, match=f"{key}: .* is not supported"):
            make_trial(run=run, top={"config": copy.deepcopy(config)})
        del config[key]
    trial = make_trial(run=run, top={"config": config})
    assert trial.config.num_env_runners == config["num_workers"]


@pytest.mark.parametrize(
    ("config", "refused"),
    [
        ({"env": ATARI, "preprocessor_pref": "rllib"}, "preprocessor_pref"),
        ({"env": ATARI, "model": {"custom_preprocessor": "MyPreprocessor"}}, "raw frames"),
        ({"env": ATARI, "model": {"dim": 42}, "env_config": {"img_width": 9}}, "Keep one"),
        ({"env": ATARI, "model": {"dim": "a"}}, "dim: should be"),
        ({"env": "Pong-ramNoFrameskip-v4"}, "partly_observed_atari.*Pong-v5"),
        ({"observation_filter": "MeanStdFilter", "synchronize_filters": False}, "share one"),
        ({"model": {"use_lstm": True, "lstm_use_prev_action_reward": True}}, "rllib/PPO"),
        ({"model": {"post_fcnet_hiddens": [5], "post_fcnet_activation": "tanh"}}, "conv_activ"),
        ({"run": "DQN", "hiddens": [], "model": {"no_final_linear": True}}, "no_final_linear"),
        ({"run": "DQN", "buffer_size": 9000, "worker_side_prioritization": True}, "highest"),
        ({"run": "DQN", "per_worker_exploration": True}, "run: APEX"),
        ({"run": "A2C", "opt_type": "adam"}, "opt_type"),
    ],
)
def test_a_key_is_refused_where_it_changed_the_agent(config, refused):
    with pytest.raises(InputError, match=refused):
        make_trial(**config)


@pytest.mark.parametrize(
    ("config", "model", "key", "value"),
    [
        ({}, {"custom_model": "impala_cnn_torch"}, "no_final_linear", True),
        ({"run": "DQN"}, {}, "no_final_linear", True),
        ({}, {}, "post_fcnet_activation", "tanh"),
        ({}, {"post_fcnet_hiddens": [5]}, "post_fcnet_activation", "relu"),
        ({"env": ATARI}, {}, "grayscale", False),
        ({"env": ATARI}, {}, "dim", 84),
    ],
)
def test_a_model_key_is_accepted_where_it_changed_nothing(config, model, key, value):
    with_key = make_trial(**config, model=model | {key: value})
    assert with_key.config == make_trial(**config, model=model).config


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {
                "run": "DQN",
                "schedule_max_timesteps": 1000,
                "exploration_fraction": 0.1,
                "beta_annealing_fraction": 0.2,
                "final_prioritized_replay_beta": 1,
            },
            {"epsilon": [[0, 1], [100, 0.02]], BUFFER + "beta": [[0, 0.4], [200, 1]]},
        ),
        (
            {"run": "APEX", "num_workers": 0, "exploration_config": {"final_epsilon": 0.1}},
            {"epsilon": [[0, 1], [10000, 0.1]], "epsilon_spread": 0},
        ),
        (
            {"run": "APPO", "model": {"use_lstm": True, "lstm_use_prev_action_reward": True}},
            {"model.lstm_use_prev_action": True, "model.lstm_use_prev_reward": True},
        ),
        (
            {"run": "APPO", "model": {"post_fcnet_activation": "tanh"}},
            {"model.head_fcnet_activation": "tanh"},
        ),
        ({"evaluation_interval": 0}, {"evaluation_interval": None}),
    ],
)
def test_keys_that_are_translated_together(config, expected):
    assert_settings(make_trial(**config), expected)


@pytest.mark.parametrize(
    ("env", "model", "shape"),
    [
        (ATARI, {"dim": 42, "grayscale": False, "framestack": False}, (42, 42, 1)),
        ("Breakout-v5", {"dim": 42, "custom_model": "impala_cnn_torch"}, (42, 42, 4)),
    ],
)
def test_dim_and_framestack_shape_ataris_frames(env, model, shape):
    trial = make_trial(env, model=model)
    plugin = find_env(trial.experiment.env)
    envs = plugin.factory(plugin.options(**trial.config.env_config), [0])
    try:
        assert envs.reset(np.arange(1)).shape == (1, *shape)
    finally:
        envs.close()
    assert not any("model.dim" in notice for notice in trial.notices)


@pytest.mark.parametrize(
    ("old", "env", "env_config"),
    [
        ("procgen:procgen-coinrun-v0", "procgen-coinrun-v0", {}),
        ("Blackjack-v0", "Blackjack-v1", {}),
        ("FrozenLake-v0", "FrozenLake-v1", {}),
        ("Taxi-v2", "Taxi-v3", {}),
        ("BipedalWalker-v2", "BipedalWalker-v3", {}),
        ("CarRacing-v0", "CarRacing-v2", {}),
        ("Humanoid-v1", "Humanoid-v3", {}),
        ("Breakout-v4", "Breakout-v5", {}),
        ("Breakout-v0", "Breakout-v5", {"repeat_action_probability": 0.25}),
        ("ALE/Breakout-v5", "Breakout-v5", {"repeat_action_probability": 0.25}),
        ("SpaceInvadersDeterministic-v4", "SpaceInvaders-v5", {"frame_skip": 3}),
    ],
)
def test_env_names_of_2020(old, env, env_config):
    trial = make_trial(old)
    assert (trial.experiment.env, trial.config.env_config) == (env, env_config)
