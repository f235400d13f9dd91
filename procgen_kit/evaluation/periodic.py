"""Evaluation during training."""

from typing import Any

from torch import Tensor

from procgen_kit.datasets.scores import normalized_score
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import local_device
from procgen_kit.experiment.trial import Trial
from procgen_kit.interruption import Interrupted
from procgen_kit.learning.fused import enable_fusion
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.episode_window import EpisodeWindow
from procgen_kit.seeding import derive_seed, preserving_random_state


class Evaluator:
    """Rolls out a trial's weights, on held-out levels if it trains on a fixed set.

    Its steps do not count towards the budget. Env faults are judged over all its evaluations.
    """

    def __init__(self, trial: Trial, callbacks: Callbacks | None = None) -> None:
        self._callbacks = callbacks
        self._trial, self._guard = trial, FaultGuard(trial.config.env_timeout_s)

    def evaluate(self, weights: dict[str, Tensor], result: dict[str, Any]) -> dict[str, Any] | None:
        """Return the `evaluation` section of `result`, or None if it was interrupted."""
        trial, config, held_out = self._trial, self._trial.config, self._held_out_levels()
        seed = derive_seed(config.seed or 0, "evaluation", result["training_iteration"])
        device = local_device(config)
        window, earlier_faults = EpisodeWindow(1), self._guard.faults
        playing, episodes = trial.for_rollout({"env_config": held_out}), config.evaluation_duration
        try:
            with preserving_random_state(), self._guard.armed():
                rollout = Rollout(
                    playing,
                    weights,
                    episodes,
                    seed,
                    device,
                    self._callbacks,
                    self._guard,
                    per_game=True,
                )
                if getattr(config, "fused_kernels", False):  # torch may have only one thread.
                    enable_fusion(rollout.policy)
                window.add(list(rollout.play()))
        except Interrupted:
            return None

        section = window.results() | {"num_env_faults": self._guard.faults - earlier_faults}
        section.pop("custom_metrics_this_iter", None)  # The same episodes as `custom_metrics`.
        if held_out:
            # A return over several games depends on their mix of episodes, so gaps are per game.
            trained = result.get("games", {trial.game: result})
            for game, tested in section.get("games", {playing.game: section}).items():
                train = trained.get(game, {}).get("episode_reward_mean")
                if None not in (train, test := tested["episode_reward_mean"]):
                    tested["train_test_gap"] = train - test
        return section | normalized_score(trial, section["episode_reward_mean"])

    def _held_out_levels(self) -> dict[str, int]:
        config = self._trial.config
        options = find_env(self._trial.experiment.env).options.model_validate(config.env_config)
        held_out: dict[str, int] = options.held_out() if hasattr(options, "held_out") else {}
        chosen = config.evaluation_config.get("env_config") or {}
        return {} if held_out.keys() & chosen.keys() else held_out
