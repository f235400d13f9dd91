"""Playing whole episodes with a saved policy."""

import math
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.compat.translate import translate_rollout_config
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.spaces import AgentSpace
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, located, notify
from procgen_kit.evaluation.backend import backend_of, load_policy
from procgen_kit.evaluation.levels import episode_assigner
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.versus import RandomAgents
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.experiment.trial import Trial, check_rollout_keys
from procgen_kit.experiment.variants import merged
from procgen_kit.learning.gpus import find_gpus
from procgen_kit.learning.policy import Policy
from procgen_kit.loading.stored import stored_trial
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.episode_window import custom_metrics, normalized
from procgen_kit.sampling.player import Outcome
from procgen_kit.seeding import derive_seed, seed_process

_GAME_KEYS = ["env_name", "distribution_mode"]


class Rollout:
    """`trial`'s policy with these weights, in `trial`'s env.

    It plays `episodes` episodes, in each of the trial's games if `per_game` is set. With `levels`,
    it instead plays each of those once in each game. Several games take turns.
    """

    def __init__(
        self,
        trial: Trial,
        weights: dict[str, Tensor],
        episodes: int,
        seed: int,
        device: torch.device,
        callbacks: Callbacks | None = None,
        guard: FaultGuard | None = None,
        wrap: Callable[[VectorEnv], VectorEnv] = lambda env: env,
        *,
        per_game: bool = False,
        levels: Sequence[int] | None = None,
    ) -> None:
        self._guard, games = guard, trial.games
        if levels or per_game:
            episodes = (len(levels) if levels else episodes) * len(games)
        self.trial, self._episodes, self._seed = trial, episodes, seed
        config, callbacks = trial.config, callbacks or Callbacks()
        backend = backend_of(trial.algorithm)
        # A stream of its own: rollout with the training seed must not replay the training levels.
        count = min(episodes, backend.max_rollout_envs)
        seeds = [derive_seed(seed, "rollout env", row) for row in range(count)]
        self.env = wrap(trial.make_guarded_env(seeds, guard) if guard else trial.make_env(seeds))
        assign = episode_assigner(self.env, games, levels)
        opponent = None
        if name := getattr(config, "opponent", None):
            with located("opponent"):
                opponent = load_opponent(name, trial, self.env)
        self.policy, self._play = backend.make_player(
            trial, weights, self.env, device, callbacks, assign, opponent
        )

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        changes: Mapping[str, Any],
        episodes: int,
        seed: int,
        env: str | None = None,
        callbacks: Callbacks | None = None,
        all_levels: bool = False,
        *,
        per_game: bool = False,
        levels: Sequence[int] | None = None,
        device: torch.device | None = None,
    ) -> "Rollout":
        """Play a checkpoint in its own env or in `env`, with `changes` to the config."""
        trial = rollout_trial(checkpoint, changes, env, all_levels)
        weights = checkpoint.weights()
        with located(checkpoint.folder):
            device = device or best_device()
            return cls(
                trial, weights, episodes, seed, device, callbacks, per_game=per_game, levels=levels
            )

    def play(self, video_dir: Path | None = None, endless: bool = False) -> Iterator[Outcome]:
        seed_process(derive_seed(self._seed, "rollout actions"))
        with closing(self.env), closing(VideoRecorder(self.env, video_dir, self._seed)) as videos:
            for outcome in self._play(sys.maxsize if endless else self._episodes, videos):
                if self._guard:
                    self._guard.note_finished_episodes(1)
                yield outcome


def load_opponent(name: str, trial: Trial, env: VectorEnv) -> tuple[Policy, bool]:
    """Its policy, as its own rollout would have it, and whether that explores."""
    space = env.observation_space
    if not isinstance(space, AgentSpace) or len(space.names) != 2:
        raise InputError(f"needs an env with two agents, which '{trial.experiment.env}' is not.")
    if name == "random":
        return RandomAgents(space), True
    checkpoint = find_checkpoint(Path(name).expanduser(), notify)
    other = rollout_trial(checkpoint, {})
    with located(checkpoint.folder):
        if not other.config.is_multi_agent:
            raise InputError(f"{other.experiment.run} is no multi-agent algorithm.")
        if other.experiment.env != trial.experiment.env:
            notify(f"The opponent was trained in '{other.experiment.env}'.")
        policy = load_policy(other, checkpoint.weights(), env)
    trained = checkpoint.description.result.get("timesteps_total", 0)
    notify(f"The opponent is {checkpoint.folder} ({trained:,} steps).")
    return policy, other.config.explore


def rollout_trial(
    checkpoint: Checkpoint,
    changes: Mapping[str, Any],
    env: str | None = None,
    all_levels: bool = False,
) -> Trial:
    """Return the checkpoint's experiment as rollout plays it."""
    experiment = checkpoint.description.experiment
    changes = translate_rollout_config(changes, env or experiment["env"])
    check_rollout_keys(changes, "--config")
    if env and env != experiment["env"]:
        experiment = _in_another_env(experiment, env, changes.get("env_config") or {})
    else:
        require_plugin_files(checkpoint)
    with located(checkpoint.folder):
        trained = stored_trial(checkpoint.description.name, experiment)
    with located("--config"):
        return trained.for_rollout(on_all_levels(trained, changes) if all_levels else changes)


def _in_another_env(
    experiment: dict[str, Any], env: str, env_config: dict[str, Any]
) -> dict[str, Any]:
    """Drop the first env's options. Between two Procgen envs, only the game and its mode stay."""
    config, before = dict(experiment["config"]), experiment["config"]["env_config"]
    with located("--env"):
        shared = [
            key for key in _GAME_KEYS if key in before.keys() & find_env(env).options.model_fields
        ]
    kept = {key: before[key] for key in shared} if shared == _GAME_KEYS else {}
    config["env_config"] = kept | env_config
    config["evaluation_config"] = config["evaluation_config"] | {"env_config": {}}
    config.pop("reference_returns", None)
    return experiment | {"env": env, "config": config}


def on_all_levels(trained: Trial, changes: Mapping[str, Any]) -> Mapping[str, Any]:
    """Add to `changes` what lifts a fixed set of Procgen levels, unless rollout's were chosen."""
    chosen = merged(trained.config.evaluation_config, changes).get("env_config") or {}
    is_fixed = _has_levels(trained) and trained.config.env_config.get("num_levels")
    if is_fixed and not chosen.keys() & {"num_levels", "start_level"}:
        return merged(changes, {"env_config": {"num_levels": 0, "start_level": 0}})
    return changes


def describe_levels(trial: Trial, chosen: str | None = None) -> str | None:
    """Return which Procgen levels a trial plays, in words, or None for any other env."""
    if not _has_levels(trial):
        return None
    options = trial.config.env_config
    first, count = options.get("start_level", 0), options.get("num_levels")
    if (mode := options.get("distribution_mode")) == "exploration":
        return "the one level of exploration mode"
    levels = f"levels {first} to {first + count - 1}" if count else "all levels"
    levels = f"levels {chosen}" if chosen else levels
    return f"{levels} in {mode} mode" if isinstance(mode, str) else levels


def _has_levels(trial: Trial) -> bool:
    """Recognise Procgen by its options: the kit's, EnvPool's, or those given to a 2020 wrapper."""
    keys = {*trial.config.env_config, *find_env(trial.experiment.env).options.model_fields}
    return {"num_levels", "env_name"} <= keys or "use_sequential_levels" in keys


def best_device() -> torch.device:
    """Return the first GPU if torch can compute on it, or else the CPU."""
    return torch.device("cuda" if find_gpus().names else "cpu")


def summarize(
    outcomes: Sequence[Outcome], score_range: tuple[float, float] | None
) -> dict[str, Any]:
    """Return a row for each episode, and the mean returns with their standard errors.

    For several games, `games` has each one's, and `normalized_return` is the mean over the games.
    """
    rows = [
        {
            "return": outcome.total_reward,
            "length": outcome.length,
            "level_seed": outcome.level_seed,
            **({"game": outcome.game} if outcome.game else {}),
            **({"agent_returns": outcome.agent_returns} if outcome.agent_returns else {}),
            **({"custom_metrics": outcome.custom_metrics} if outcome.custom_metrics else {}),
        }
        for outcome in outcomes
    ]
    summary: dict[str, Any] = {"episodes": rows} | _means(outcomes, score_range)
    summary["custom_metrics"] = custom_metrics(outcomes)
    if not (ranges := outcomes[0].score_ranges):
        return summary
    games = {
        game: _means([outcome for outcome in outcomes if outcome.game == game], own_range)
        for game, own_range in ranges.items()
    }
    scores = [game["normalized_return"] for game in games.values()]
    errors = [game["normalized_return_standard_error"] for game in games.values()]
    return summary | {
        "games": games,
        "normalized_return": None if None in scores else statistics.fmean(scores),
        "normalized_return_standard_error": (
            None if None in errors else math.hypot(*errors) / len(errors)
        ),
    }


def _means(outcomes: Sequence[Outcome], score_range: tuple[float, float] | None) -> dict[str, Any]:
    returns = [outcome.total_reward for outcome in outcomes]
    mean = statistics.fmean(returns) if returns else None
    error = float(np.std(returns, ddof=1)) / len(returns) ** 0.5 if len(returns) > 1 else None
    return {
        "mean_return": mean,
        "mean_return_standard_error": error,
        "normalized_return": normalized(mean, score_range),
        "normalized_return_standard_error": (
            error / (score_range[1] - score_range[0]) if score_range and error is not None else None
        ),
    }
