"""Playing whole episodes with a saved policy."""

import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from procgen_kit import interruption
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.compat.translate import translate_rollout_config
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.spaces import AgentSpace
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, located, notify
from procgen_kit.evaluation.versus import RandomAgents, Versus
from procgen_kit.evaluation.video import Filming
from procgen_kit.experiment.stored import stored_trial
from procgen_kit.experiment.trial import Trial, check_rollout_keys
from procgen_kit.learning.policy import Policy
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.player import Outcome, Player, Table
from procgen_kit.seeding import derive_seed, seed_process

_MOST_ENVS = 16


class Rollout:
    """`trial`'s policy with these weights, in `trial`'s env."""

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
    ) -> None:
        self._guard = guard
        self.trial, self._episodes, self._seed = trial, episodes, seed
        config, callbacks = trial.config, callbacks or Callbacks()
        # A stream of its own: rollout with the training seed must not replay the training levels.
        count = 1 if config.is_stock else min(episodes, _MOST_ENVS)
        seeds = [derive_seed(seed, "rollout env", row) for row in range(count)]
        self.env = wrap(trial.make_guarded_env(seeds, guard) if guard else trial.make_env(seeds))
        self.policy: nn.Module
        self._play: Callable[[int, Filming], Iterator[Outcome]]
        if config.is_stock:
            from procgen_kit.rllib.stock_rollout import StockPlayer

            with _weights_must_fit():
                stock = StockPlayer(trial, weights, Table(self.env, config, callbacks))
            self.policy, self._play = stock.runner.module, stock.play
        else:
            self.policy = policy = _load_policy(trial, weights, self.env)
            if opponent := getattr(config, "opponent", None):
                with located("opponent"):
                    policy = Versus(policy, *load_opponent(opponent, trial, self.env))
            self._play = partial(
                play_episodes, Player(self.env, policy.to(device), config, device, callbacks)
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
    ) -> "Rollout":
        """In the env that it was trained in, or in `env`, with `changes` to the config."""
        trial = rollout_trial(checkpoint, changes, env)
        weights = checkpoint.weights()
        with located(checkpoint.folder):
            return cls(trial, weights, episodes, seed, best_device(), callbacks)

    def play(self, video_dir: Path | None = None, endless: bool = False) -> Iterator[Outcome]:
        seed_process(derive_seed(self._seed, "rollout actions"))
        with closing(self.env), closing(Filming(self.env, video_dir, self._seed)) as filming:
            for outcome in self._play(sys.maxsize if endless else self._episodes, filming):
                if self._guard:
                    self._guard.note_finished_episode()
                yield outcome


def _load_policy(trial: Trial, weights: dict[str, Tensor], env: VectorEnv) -> Policy:
    policy = trial.make_policy(env.observation_space, env.action_space)
    with _weights_must_fit():
        policy.load_state_dict(weights)
    policy.prepare_rollout()
    return policy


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
        policy = _load_policy(other, checkpoint.weights(), env)
    trained = checkpoint.description.result.get("timesteps_total", 0)
    notify(f"The opponent is {checkpoint.folder} ({trained:,} steps).")
    return policy, other.config.explore


def rollout_trial(
    checkpoint: Checkpoint, changes: Mapping[str, Any], env: str | None = None
) -> Trial:
    experiment = checkpoint.description.experiment
    with located(checkpoint.folder):
        trained = stored_trial(
            checkpoint.description.name, experiment | {"env": env or experiment["env"]}
        )
    changes = translate_rollout_config(changes, trained.experiment.env)
    check_rollout_keys(changes, "--config")
    with located("--config"):
        return trained.for_rollout(changes)


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


@contextmanager
def _weights_must_fit() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise InputError(
            "the weights do not fit. The model, the observation filter or the env's spaces differ"
            f" from those in training. {error}"
        ) from None


def play_episodes(player: Player, count: int, filming: Filming) -> Iterator[Outcome]:
    """Begins exactly `count` episodes and finishes every one, in the order that they began.

    Stopping at the first `count` to finish would favour short episodes.
    """
    playing: dict[int, int] = {}
    finished: dict[int, Outcome] = {}
    free, begun, reported = np.arange(player.env.num_envs), 0, 0
    while reported < count:
        interruption.check()
        if len(free := free[: count - begun]):
            player.begin(free)
            for row in free.tolist():
                playing[row], begun = begun, begun + 1
            filming.add_frames({row: playing[row] for row in free.tolist()})
        free = player.move(np.array(sorted(playing))).ended
        if lost := sorted(player.env._meter.lost.intersection(free.tolist())):
            player.begin(np.array(lost))  # A renewed env plays its episode again.
            free = np.setdiff1d(free, lost)
        filming.add_frames(playing)
        for row in free.tolist():
            number = playing.pop(row)
            finished[number] = player.outcome(row)
            filming.finish(number)
        while reported in finished:
            yield finished.pop(reported)
            reported += 1


def summarize(
    outcomes: Sequence[Outcome], score_range: tuple[float, float] | None
) -> dict[str, Any]:
    returns = [outcome.total_reward for outcome in outcomes]
    mean = statistics.fmean(returns)
    error = float(np.std(returns, ddof=1)) / len(returns) ** 0.5 if len(returns) > 1 else None
    normalized = normalized_error = None
    if score_range:
        low, high = score_range
        normalized = (mean - low) / (high - low)
        normalized_error = None if error is None else error / (high - low)
    return {
        "episodes": [
            {
                "return": outcome.total_reward,
                "length": outcome.length,
                "level_seed": outcome.level_seed,
                **({"agent_returns": outcome.agent_returns} if outcome.agent_returns else {}),
            }
            for outcome in outcomes
        ],
        "mean_return": mean,
        "mean_return_standard_error": error,
        "normalized_return": normalized,
        "normalized_return_standard_error": normalized_error,
    }
