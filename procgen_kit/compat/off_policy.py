"""The keys of RLlib's old DQN, Ape-X and SAC that change shape, and not only name."""

from collections.abc import Callable, Collection
from typing import Any

from procgen_kit.compat import keys
from procgen_kit.errors import InputError, notify
from procgen_kit.options import as_mapping

_BUFFER = {
    "buffer_size": "capacity",
    "prioritized_replay_alpha": "alpha",
    "prioritized_replay_beta": "beta",
}
_ANNEALING = ("final_prioritized_replay_beta", "prioritized_replay_beta_annealing_timesteps")
_RATES = {
    "actor_learning_rate": "actor_lr",
    "critic_learning_rate": "critic_lr",
    "entropy_learning_rate": "alpha_lr",
}
_WARM_UP = "num_steps_sampled_before_learning_starts"
_DEPRECATED = (
    *("grad_norm_clipping", "schedule_max_timesteps", "exploration_final_eps", "soft_q"),
    *("exploration_fraction", "beta_annealing_fraction", "per_worker_exploration"),
    *("softmax_temp", "parameter_noise"),
)
_EPSILON = {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10_000}
_PER_WORKER = "PerWorkerEpsilonGreedy"


def convert_off_policy(
    config: dict[str, Any],
    model: dict[str, Any],
    accepted: Collection[str],
    drop: Callable[..., None],
) -> None:
    """Rewrite `config` and `model` in place.

    `drop(values, key, place)` removes a key and reports that it has no effect.
    """
    _deprecated(config, accepted)
    if isinstance(optimizer := config.get("optimizer"), dict):
        config["optimizer"] = optimizer = dict(optimizer)
        for key in [key for key in optimizer if f"optimizer.{key}" in keys.OFF_POLICY]:
            drop(optimizer, key, "optimizer.")
    _buffer(config, drop, "prioritized" if "epsilon" in accepted else "uniform")
    if "epsilon" in accepted and config.get("exploration_config"):
        _exploration(config, "epsilon_spread" in accepted, drop)
    if "alpha_lr" in accepted:
        for key, value in as_mapping(
            config.pop("optimization", None), "config.optimization"
        ).items():
            _set(config, _RATES.get(key, f"optimization.{key}"), value, f"optimization.{key}")
        for key in ("policy_model", "policy_model_config", "Q_model", "q_model_config"):
            for name, value in as_mapping(config.pop(key, None), f"config.{key}").items():
                if model.setdefault(name, value) != value:
                    raise InputError(f"config.{key}.{name}: actor and critics share one `model`.")
    if config.get("no_done_at_end") is True:
        del config["no_done_at_end"]
        notify("no_done_at_end: a time-out always bootstraps here, and a true end never does.")


def _set(values: dict[str, Any], key: str, value: Any, old: str) -> None:
    if values.setdefault(key, value) != value:
        raise InputError(f"config.{old}: means the same as {key}, but differs. Keep one.")


def _deprecated(config: dict[str, Any], accepted: Collection[str]) -> None:
    """Rewrite the keys that Ray 0.8.5 had deprecated, as it did itself."""
    for key in _DEPRECATED:
        if key not in accepted and config.get(key) == -1:  # Its mark for "not set".
            del config[key]
    if "grad_norm_clipping" in config:
        config["grad_clip"] = config.pop("grad_norm_clipping")
    steps = {}
    for key in ("exploration_fraction", "beta_annealing_fraction"):
        if key in config and key not in accepted:
            try:
                steps[key] = round(float(config[key]) * float(config["schedule_max_timesteps"]))
            except (KeyError, TypeError, ValueError, OverflowError):
                raise InputError(
                    f"config.{key}: should be a number, beside a number of schedule_max_timesteps."
                ) from None
            del config[key]
    if steps:
        del config["schedule_max_timesteps"]
    if "beta_annealing_fraction" in steps:
        config[_ANNEALING[1]] = steps["beta_annealing_fraction"]
    exploration: dict[str, Any] = {}
    if "exploration_fraction" in steps:
        exploration["epsilon_timesteps"] = steps["exploration_fraction"]
    if "exploration_final_eps" in config and "exploration_final_eps" not in accepted:
        exploration["final_epsilon"] = config.pop("exploration_final_eps")
    is_per_worker = config.pop("per_worker_exploration", None)
    if is_per_worker or (is_per_worker is not None and "epsilon_spread" in accepted):
        exploration["type"] = _PER_WORKER if is_per_worker else "EpsilonGreedy"
    if exploration:
        given = as_mapping(config.get("exploration_config"), "config.exploration_config")
        config["exploration_config"] = given | exploration


def _buffer(config: dict[str, Any], drop: Callable[..., None], old_default: str) -> None:
    buffer = as_mapping(config.get("replay_buffer_config"), "config.replay_buffer_config")
    old_keys = (*_BUFFER, *_ANNEALING, "prioritized_replay", "prioritized_replay_eps")
    old = {key: each.pop(key) for each in (buffer, config) for key in old_keys if key in each}
    for key in ("learning_starts", "min_size_for_sampling"):
        if key in buffer:
            _set(config, _WARM_UP, buffer.pop(key), f"replay_buffer_config.{key}")
    if str(buffer.get("type")).endswith("ReplayBuffer"):
        buffer["type"] = "prioritized" if "Prioritized" in buffer["type"] else "uniform"
    if "prioritized_replay" in old:
        kind = "prioritized" if old.pop("prioritized_replay") else "uniform"
        _set(buffer, "type", kind, "prioritized_replay")
    about_priorities = [key for key in old if "prioritized" in key]
    if old and "type" not in buffer:
        buffer["type"] = old_default
        notify(f"Replay is {old_default}, as it was by default beside these old keys.")
    for key in about_priorities:
        if key == "prioritized_replay_eps":
            config[key] = old.pop(key)  # keys.OFF_POLICY has its rule.
        elif buffer["type"] == "uniform":
            drop(old, key, "")
    if old.keys() & set(_ANNEALING):
        last, steps = old.pop(_ANNEALING[0], 0.4), old.pop(_ANNEALING[1], 20_000)
        old["prioritized_replay_beta"] = [
            [0, old.get("prioritized_replay_beta", 0.4)],
            [steps, last],
        ]
    for key, value in old.items():
        _set(buffer, _BUFFER[key], value, key)
    if buffer:
        config["replay_buffer_config"] = buffer


def _exploration(config: dict[str, Any], is_apex: bool, drop: Callable[..., None]) -> None:
    given = as_mapping(config.pop("exploration_config"), "config.exploration_config")
    kind = given.pop("type", _PER_WORKER if is_apex else "EpsilonGreedy")
    if is_apex and kind == _PER_WORKER and given.keys() <= _EPSILON.keys():
        if not given or config.get("num_workers", config.get("num_env_runners")) != 0:
            for key in list(given):  # Each worker had a constant epsilon, whatever these said.
                drop(given, key, "exploration_config.")
            return
        kind = "EpsilonGreedy"
    *ends, steps = (given.pop(key, default) for key, default in _EPSILON.items())
    if given or kind != "EpsilonGreedy":
        raise InputError(
            f"config.exploration_config: {next(iter(given), kind)!r:.60} is not supported."
            " See `epsilon`, `exploration`, `noisy` and `run: APEX`."
        )
    if is_apex:  # The file asks for one schedule in all runners.
        config.setdefault("epsilon_spread", 0)
    _set(
        config,
        "epsilon",
        [[0, ends[0]], [steps, ends[1]]] if steps else ends[1],
        "exploration_config",
    )
