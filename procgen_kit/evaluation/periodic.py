"""Evaluation during training."""

import functools
from typing import Any

import torch
from torch import Tensor

from procgen_kit.datasets.scores import normalized_score
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.trial import Trial
from procgen_kit.interruption import Interrupted
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.seeding import derive_seed, random_state, set_random_state

_guard = functools.cache(FaultGuard)


def evaluate(trial: Trial, weights: dict[str, Tensor], result: dict[str, Any]) -> dict[str, Any]:
    """The `evaluation` section of `result`. Its steps do not count towards the budget."""
    config = trial.config
    options = find_env(trial.experiment.env).options.model_validate(config.env_config)
    held_out = options.held_out() if hasattr(options, "held_out") else {}
    if held_out.keys() & (config.evaluation_config.get("env_config") or {}).keys():
        held_out = {}  # The file has chosen the levels itself.

    on_gpu = config.num_gpus_per_learner and not getattr(config, "num_learners", 0)
    seed = derive_seed(config.seed or 0, "evaluation", result["training_iteration"])
    window, state = EpisodeWindow(1), random_state()
    try:
        rollout = Rollout(
            trial.for_rollout({"env_config": held_out}),
            weights,
            config.evaluation_duration,
            seed,
            torch.device("cuda" if on_gpu else "cpu"),
            guard=_guard(config.env_timeout_s),
        )
        window.add(list(rollout.play()))
    except Interrupted:
        return {}
    finally:
        set_random_state(state)  # Training goes on exactly as it would have without evaluation.

    section = window.results()
    section |= normalized_score(trial, section["episode_reward_mean"])
    if held_out and None not in (result["episode_reward_mean"], section["episode_reward_mean"]):
        section["train_test_gap"] = result["episode_reward_mean"] - section["episode_reward_mean"]
    return {"evaluation": section}
