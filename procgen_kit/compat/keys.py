"""What becomes of each key from Ray 0.8 and later RLlib. docs/old-keys.md is made from this."""

from dataclasses import dataclass
from enum import Enum
from typing import Any


@dataclass(frozen=True)
class Renamed:
    """The key is honoured under another name."""

    to: str
    note: str = ""


@dataclass(frozen=True)
class Inert:
    """The key is accepted with any value, and has no effect."""

    why: str


@dataclass(frozen=True)
class Only:
    """The key is inert with one of these values, and refused with any other."""

    values: tuple[Any, ...]
    instead: str

    def allows(self, value: Any) -> bool:
        """A section in which everything is off counts as empty."""
        is_empty = isinstance(value, dict) and all(each in OFF for each in value.values())
        return ({} if is_empty else value) in self.values


class Condition(Enum):
    """A property of an experiment on which a key's effect depended."""

    ATARI = "On Atari"
    FILTERED = "With an `observation_filter`"
    LSTM = "With `use_lstm`"
    MODEL_GIVES_OUTPUTS = "With a built-in model, unless `hiddens` follow it"
    OTHER_HEAD_ACTIVATION = "With `post_fcnet_hiddens`, if it differs from `conv_activation`"
    PRIORITIZED = "With prioritized replay"


@dataclass(frozen=True)
class Conditional:
    """The key follows `rule` under the condition. Elsewhere it had no effect, and has none."""

    condition: Condition
    rule: Renamed | Only


Rule = Renamed | Inert | Only | Conditional
OFF: tuple[Any, ...] = (None, False, 0, "", {}, [])


def _each(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_STOCK = "Remove it, or use RLlib's own algorithm, as in `run: rllib/PPO`."
_TORCH = Inert("everything runs on torch")
_THROUGHPUT = Inert("it tuned the speed or memory of RLlib's own pipeline")
_FAULTS = Inert("failed runners and envs are always replaced")
_LOGGING = Inert("the kit has its own results and logs")
_EVALUATION = Inert("evaluation runs in the trial's own process")
_MEMORY = Inert("Ray no longer takes memory quotas")

EXPERIMENT: dict[str, Rule] = {
    "storage_path": Renamed("local_dir"),
    **_each(Inert("a trial whose process dies always resumes"), "max_failures"),
    **_each(
        Inert("results are always written straight to their folder"),
        "sync_on_checkpoint sync_to_driver",
    ),
    "trial_name_creator": Only(OFF, "Trials are named by their grid values. Remove it."),
    **_each(_LOGGING, "loggers verbose log_to_file"),
    "resources_per_trial": Only(OFF, "Use num_env_runners and num_gpus_per_learner in config."),
    "export_formats": Only(OFF, "Use `procgen-kit export`."),
    "checkpoint_score_attr": Only(
        (None, "training_iteration"),
        "The best return is kept anyway. See `best_checkpoint_metric`.",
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
    "worker_side_prioritization": Conditional(
        Condition.PRIORITIZED, Only(OFF, "New samples get the highest priority so far. Remove it.")
    ),
    "vtrace": Only((True,), "IMPALA and APPO always use V-trace. Without it, use A2C or PPO."),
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
        _THROUGHPUT,
        """sample_async compress_observations remote_worker_envs remote_env_batch_wait_ms
        use_exec_api create_env_on_driver create_env_on_local_worker disable_env_checking""",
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
    "shuffle_sequences": Only((True,), "Minibatches are always shuffled. Remove it."),
    "synchronize_filters": Conditional(
        Condition.FILTERED, Only((True,), "All runners share one filter. Remove it.")
    ),
    "preprocessor_pref": Conditional(
        Condition.ATARI,
        Only(
            ("deepmind",),
            "Remove it, and set img_height, img_width, gray_scale, stack_num and frame_skip in"
            " env_config.",
        ),
    ),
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
        Only(OFF, "Record a checkpoint with `rollout --video-dir`."),
        "monitor record_env render_env",
    ),
    "callbacks": Only(OFF, "Put your hooks in callbacks.py, which is always used."),
    "custom_eval_function": Only(OFF, "Use on_train_result in callbacks.py."),
    "in_evaluation": Only(OFF, "Remove it."),
    **_each(Only(OFF, "Remove it."), "optimizer custom_resources_per_worker _fake_sampler"),
    **_each(
        Only(OFF, "Remove it, and export the variables before Ray starts."),
        "extra_python_environs_for_driver extra_python_environs_for_worker",
    ),
    "output": Only(OFF, _STOCK),
    "multiagent": Only(OFF, "Envs have one agent. Remove it."),
}

IMPALA: dict[str, Rule] = {
    **_each(
        _THROUGHPUT,
        """num_data_loader_buffers num_aggregation_workers learner_queue_size learner_queue_timeout
        max_sample_requests_in_flight_per_worker""",
    ),
    "broadcast_interval": Only((1,), "Remove it, or write `run: rllib/IMPALA`."),
    "minibatch_buffer_size": Only((1,), "A batch's epochs follow one another. Remove it."),
    "replay_proportion": Only(OFF, "Remove it, or replay with `run: ACER`."),
    "replay_buffer_num_slots": Inert("only `replay_proportion` used it"),
    "opt_type": Only(("adam",), "The optimizer is Adam. Remove it, and tune lr again."),
    **_each(Inert("only RMSProp used it"), "decay momentum epsilon"),
}
"""Further keys of `config` for IMPALA and APPO."""

IGNORED_BY_RLLIB = ("vtrace", "minibatch_buffer_size", "replay_proportion", "opt_type")
"""Keys that RLlib's own IMPALA and APPO still take, but honour at one value only."""

OFF_POLICY: dict[str, Rule] = {
    "grad_norm_clipping": Renamed("grad_clip"),
    **_each(
        Renamed("epsilon", "A fraction is one of `schedule_max_timesteps`."),
        "exploration_final_eps exploration_fraction",
    ),
    "beta_annealing_fraction": Renamed("replay_buffer_config", "As a schedule for `beta`."),
    "per_worker_exploration": Renamed("epsilon_spread", "True needs `run: APEX`."),
    "schedule_max_timesteps": Inert("it counts only beside one of those fractions"),
    "prioritized_replay_eps": Conditional(
        Condition.PRIORITIZED, Only((1e-6,), "The constant is fixed. Remove it.")
    ),
    "soft_q": Only(OFF, "Write `exploration: multinomial` and `epsilon: 1`."),
    "softmax_temp": Inert("only `soft_q` used it"),
    "parameter_noise": Only(OFF, "Write `noisy: true`, for learnt noise on the weights."),
    **_each(
        _THROUGHPUT,
        "optimizer.max_weight_sync_delay optimizer.num_replay_buffer_shards optimizer.debug",
    ),
}
"""Further keys of `config` for DQN, Ape-X and the other algorithms with replay."""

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
        max_seq_len lstm_cell_size state_shape _time_major""",
    ),
    "no_final_linear": Conditional(
        Condition.MODEL_GIVES_OUTPUTS,
        Only(OFF, "A linear layer always gives the outputs. Remove it, or write a custom_model."),
    ),
    "post_fcnet_activation": Conditional(
        Condition.OTHER_HEAD_ACTIVATION,
        Only((), "The head uses conv_activation. Set that instead, or write `run: rllib/PPO`."),
    ),
    **_each(
        Conditional(
            Condition.LSTM,
            Only(OFF, "The LSTM sees only observations. Remove it, or write `run: rllib/PPO`."),
        ),
        "lstm_use_prev_action_reward lstm_use_prev_action lstm_use_prev_reward",
    ),
    "free_log_std": Inert("a Gaussian's deviation never depends on the observation"),
    "dim": Conditional(Condition.ATARI, Renamed("env_config.img_height", "And as `img_width`.")),
    "framestack": Conditional(Condition.ATARI, Renamed("env_config.stack_num", "It is 4 or 1.")),
    **_each(
        Inert(
            "only `preprocessor_pref: rllib` read it. For Atari in colour, write"
            " `gray_scale: false` in `env_config`"
        ),
        "grayscale zero_mean",
    ),
    "use_attention": Only(OFF, "Use `use_lstm`, `run: GTrXL` or `run: rllib/PPO`."),
    "custom_action_dist": Only(OFF, "Give your algorithm a Policy of its own."),
}

ENV_CONFIG: dict[str, Rule] = {
    **_each(Inert("each game's score range is built in"), "return_min return_blind return_max"),
    **_each(Inert("`rollout --video-dir` records without it"), "render_mode"),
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
