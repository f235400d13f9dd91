"""What becomes of each key from Ray 0.8 and later RLlib. docs/old-keys.md is made from this."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Renamed:
    to: str
    note: str = ""


@dataclass(frozen=True)
class Inert:
    why: str


@dataclass(frozen=True)
class Only:
    """Inert with one of these values, and refused with any other."""

    values: tuple[Any, ...]
    instead: str


Rule = Renamed | Inert | Only
OFF: tuple[Any, ...] = (None, False, 0, "", {}, [])


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_STOCK = "Remove it, or use RLlib's own algorithm, as in `run: rllib/PPO`."
_TORCH = Inert("everything runs on torch")
_SYNCHRONOUS = Inert("sampling is dense and needs no tuning")
_FAULTS = Inert("failed runners and envs are always replaced")
_LOGGING = Inert("the kit has its own results and logs")
_EVALUATION = Inert("evaluation runs in the trial's own process")
_MEMORY = Inert("Ray no longer takes memory quotas")

EXPERIMENT: dict[str, Rule] = {
    "storage_path": Renamed("local_dir"),
    **_each(Inert("a trial whose process dies always resumes"), "max_failures"),
    **_each(Inert("results are always written straight to their folder"), "sync_on_checkpoint"),
    **_each(_LOGGING, "loggers verbose log_to_file"),
    "resources_per_trial": Only(OFF, "Use num_env_runners and num_gpus_per_learner in config."),
    "export_formats": Only(OFF, "Use `procgen-kit export`."),
    "checkpoint_score_attr": Only(
        (None, "training_iteration"), "Write `keep_best_checkpoint: true` to keep the best return."
    ),
}

STOP: dict[str, Rule] = {
    **_each(
        Renamed("timesteps_total"),
        """num_env_steps_sampled_lifetime env_runners/num_env_steps_sampled_lifetime
        num_env_steps_sampled agent_timesteps_total num_agent_steps_sampled info/num_steps_sampled
        counters/num_env_steps_sampled""",
    ),
    **_each(Renamed("episodes_total"), "env_runners/num_episodes_lifetime num_episodes_lifetime"),
    **{
        f"{scope}{section}/{old}": Renamed(scope + new)
        for scope in ("", "evaluation/")
        for section in ("env_runners", "sampler_results", "env_runner_results")
        for old, new in {
            "episode_return_mean": "episode_reward_mean",
            "episode_reward_mean": "episode_reward_mean",
            "episode_return_min": "episode_reward_min",
            "episode_return_max": "episode_reward_max",
            "episode_len_mean": "episode_len_mean",
        }.items()
    },
}

CONFIG: dict[str, Rule] = {
    **_each(Renamed("num_env_runners"), "num_workers num_rollout_workers"),
    "num_envs_per_worker": Renamed("num_envs_per_env_runner"),
    "num_cpus_per_worker": Renamed("num_cpus_per_env_runner"),
    "num_gpus_per_worker": Renamed("num_gpus_per_env_runner"),
    **_each(Renamed("num_cpus_for_main_process"), "num_cpus_for_driver num_cpus_for_local_worker"),
    "num_gpus": Renamed(
        "num_gpus_per_learner", "Above 1, that many `num_learners` get a GPU each."
    ),
    "num_learner_workers": Renamed("num_learners"),
    "num_gpus_per_learner_worker": Renamed("num_gpus_per_learner"),
    "num_cpus_per_learner_worker": Renamed("num_cpus_per_learner"),
    "sample_batch_size": Renamed("rollout_fragment_length"),
    "train_batch_size_per_learner": Renamed("train_batch_size", "Times `num_learners`."),
    **_each(Renamed("minibatch_size"), "sgd_minibatch_size mini_batch_size_per_learner"),
    "num_sgd_iter": Renamed("num_epochs"),
    "lambda_": Renamed("lambda"),
    "learning_starts": Renamed("num_steps_sampled_before_learning_starts"),
    **_each(
        Renamed("replay_buffer_config", "As `capacity`, `type`, `alpha` and `beta`."),
        """buffer_size prioritized_replay prioritized_replay_alpha prioritized_replay_beta
        final_prioritized_replay_beta prioritized_replay_beta_annealing_timesteps""",
    ),
    **_each(Inert("new samples get the highest priority so far"), "worker_side_prioritization"),
    "vtrace": Only((True,), "IMPALA always uses V-trace. Without it, use A2C."),
    "vtrace_drop_last_ts": Inert("V-trace bootstraps after the last step, and drops none"),
    "gpu": Inert("RLlib never read it; see `num_gpus_per_learner`"),
    "lr_schedule": Renamed("lr", "A schedule overrides `lr`."),
    "entropy_coeff_schedule": Renamed("entropy_coeff", "A schedule overrides `entropy_coeff`."),
    "vf_share_layers": Renamed(
        "model.vf_share_layers", "Inert with a `custom_model`, which decided that itself."
    ),
    "use_kl_loss": Renamed("kl_coeff", "False sets it to 0."),
    "model_config": Renamed("model"),
    "evaluation_num_episodes": Renamed("evaluation_duration"),
    "timesteps_per_iteration": Renamed("min_sample_timesteps_per_iteration"),
    **_each(Renamed("min_time_s_per_iteration"), "min_iter_time_s min_time_s_per_reporting"),
    "metrics_smoothing_episodes": Renamed("metrics_num_episodes_for_smoothing"),
    **_each(
        _TORCH,
        """use_pytorch framework eager eager_tracing no_eager_on_workers tf_session_args
        local_tf_session_args simple_optimizer _fake_gpus enable_connectors _enable_new_api_stack
        _enable_rl_module_api _enable_learner_api enable_rl_module_and_learner
        enable_env_runner_and_connector_v2 _disable_preprocessor_api""",
    ),
    **_each(
        _SYNCHRONOUS,
        """sample_async compress_observations remote_worker_envs remote_env_batch_wait_ms
        shuffle_sequences create_env_on_driver create_env_on_local_worker disable_env_checking""",
    ),
    **_each(
        _FAULTS,
        """ignore_worker_failures recreate_failed_workers ignore_env_runner_failures
        restart_failed_env_runners recreate_failed_env_runners restart_failed_sub_environments""",
    ),
    **_each(_LOGGING, "log_level log_sys_usage collect_metrics_timeout"),
    **_each(
        _EVALUATION,
        "evaluation_num_workers evaluation_num_env_runners evaluation_parallel_to_training",
    ),
    **_each(_MEMORY, "memory object_store_memory memory_per_worker object_store_memory_per_worker"),
    "synchronize_filters": Inert("all runners share one observation filter"),
    "preprocessor_pref": Inert("Atari games come preprocessed, and other envs need none"),
    **_each(
        Inert("it concerns RLlib's own format for offline data"),
        """input_evaluation output_compress_columns output_max_file_size postprocess_inputs
        shuffle_buffer_size""",
    ),
    "batch_mode": Inert("an algorithm that learns nothing needs no whole episodes"),
    "exploration_config": Only(
        (*OFF, {"type": "StochasticSampling"}),
        "Actions are sampled; see explore and entropy_coeff. In Q-learning it becomes epsilon.",
    ),
    "evaluation_duration_unit": Only(("episodes",), "Give evaluation_duration in episodes."),
    **_each(
        Only(OFF, "An episode's end always resets its env. Remove it."),
        "soft_horizon no_done_at_end",
    ),
    **_each(
        Only((True,), "Advantages always use the critic. `lambda: 1` turns GAE off."),
        "use_gae use_critic",
    ),
    "grad_clip_by": Only(("global_norm",), _STOCK),
    "shuffle_batch_per_epoch": Only((True,), _STOCK),
    "input": Only(
        ("sampler",), "This algorithm reads no data. See docs/data.md for those that do."
    ),
    **_each(
        Only(OFF, "Film a checkpoint with `rollout --video-dir`."), "monitor record_env render_env"
    ),
    "callbacks": Only(OFF, "Put your hooks in callbacks.py, which is always used."),
    "custom_eval_function": Only(OFF, "Use on_train_result in callbacks.py."),
    "in_evaluation": Only(OFF, "Remove it."),
    **_each(
        Only(OFF, "Remove it."),
        """optimizer custom_resources_per_worker extra_python_environs_for_driver
        extra_python_environs_for_worker""",
    ),
    "output": Only(OFF, _STOCK),
    "multiagent": Only(OFF, "Envs have one agent. Remove it."),
}

KNOWN_TO_RLLIB = {
    *("lambda_", "train_batch_size_per_learner", "use_kl_loss", "use_gae", "use_critic"),
    *("batch_mode", "grad_clip_by", "shuffle_batch_per_epoch", "compress_observations"),
    *("input", "output", "output_compress_columns", "output_max_file_size"),
    *("ignore_env_runner_failures", "restart_failed_env_runners", "log_sys_usage"),
    "vtrace",
}
"""Keys of CONFIG that RLlib's own algorithms still honour, and are passed as they are."""

_UNUSED = Inert("this model does not use it")
MODEL: dict[str, Rule] = {
    "custom_options": Renamed("custom_model_config", "Merged with it if both are given."),
    "custom_preprocessor": Renamed("config.preprocessor"),
    "post_fcnet_hiddens": Renamed("head_fcnet_hiddens"),
    **_each(
        _UNUSED,
        """conv_filters conv_activation fcnet_hiddens fcnet_activation head_fcnet_hiddens
        post_fcnet_activation no_final_linear max_seq_len lstm_cell_size state_shape
        lstm_use_prev_action_reward lstm_use_prev_action lstm_use_prev_reward _time_major""",
    ),
    "free_log_std": Inert("a Gaussian's deviation never depends on the observation"),
    **_each(
        Inert("Atari frames are 4 stacked grey 84 by 84 images"),
        "framestack dim grayscale zero_mean",
    ),
    "use_attention": Only(OFF, "Use `use_lstm`, `run: GTrXL` or `run: rllib/PPO`."),
    "custom_action_dist": Only(OFF, "Give your algorithm a Policy of its own."),
}

ENV_CONFIG: dict[str, Rule] = {
    **_each(Inert("each game's score range is built in"), "return_min return_blind return_max"),
    **_each(Inert("`rollout --video-dir` films without it"), "render_mode"),
    "rollout": Inert("rollout needs no flag"),
    "rand_seed": Only((None,), "Set config.seed, from which each env's seed is derived."),
}

SECTIONS = {
    "": EXPERIMENT,
    "stop": STOP,
    "config": CONFIG,
    "config.model": MODEL,
    "config.env_config": ENV_CONFIG,
}
