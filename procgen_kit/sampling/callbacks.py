"""Hooks into training, which the workspace's callbacks.py overrides."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from procgen_kit.learning.batch import Batch
from procgen_kit.trees import Tree

EPISODE_HOOKS = ("on_episode_start", "on_episode_step", "on_episode_end")
TRAINER_HOOKS = ("on_training_start", "on_evaluation", "on_checkpoint", "on_training_end")
HOOKS = (*EPISODE_HOOKS, "on_sample_end", "on_train_result", *TRAINER_HOOKS)


@dataclass
class Episode:
    """One episode in one env, so far."""

    env_index: int
    """Among the envs of its runner."""
    level_seed: int | None
    total_reward: float = 0.0
    """The game's own reward, before any wrapper, clipping or scaling."""
    length: int = 0
    """In game steps."""
    last_observation: Tree = None
    last_action: Tree = None
    last_reward: float = 0.0
    last_info: dict[str, Any] = field(default_factory=dict)
    user_data: dict[str, Any] = field(default_factory=dict)
    """Yours, for the life of the episode."""
    custom_metrics: dict[str, float] = field(default_factory=dict)
    """Each appears in the results as `custom_metrics/<name>_mean`, `_min` and `_max`."""
    agent_returns: dict[str, float] = field(default_factory=dict)
    """In a multi-agent env, each agent's own `total_reward`."""
    in_evaluation: bool = False
    """Whether this episode is played by an evaluation or a rollout, and so not learnt from."""


class Callbacks:
    """Hooks get keyword arguments; accept `**kwargs`. One that is not overridden is never called.

    The episode hooks and `on_sample_end` run in the runners, each of which has its own instance.
    The episode hooks also run in evaluation and rollout.
    The others run beside the `Trainer`. For RLlib's own algorithms, `trainer` is their `Algorithm`.
    """

    def on_episode_start(self, *, episode: Episode, **kwargs: Any) -> None:
        """After the reset."""

    def on_episode_step(self, *, episode: Episode, **kwargs: Any) -> None:
        """After each step of each env. This is Python on the hot path, so keep it short."""

    def on_episode_end(self, *, episode: Episode, **kwargs: Any) -> None:
        """After the last step."""

    def on_sample_end(self, *, samples: Batch, **kwargs: Any) -> None:
        """When a runner has filled its share of a batch."""

    def on_train_result(self, *, result: dict[str, Any], **kwargs: Any) -> None:
        """After each iteration. What you add to `result` is written with it."""

    def on_training_start(self, *, trainer: Any, **kwargs: Any) -> None:
        """Before the first iteration, and again when the run is resumed."""

    def on_evaluation(self, *, trainer: Any, result: dict[str, Any], **kwargs: Any) -> None:
        """After each evaluation, which is `result["evaluation"]`. `result` is a copy."""

    def on_checkpoint(self, *, trainer: Any, path: Path, **kwargs: Any) -> None:
        """After each numbered checkpoint has been written to the run directory."""

    def on_training_end(self, *, trainer: Any, result: dict[str, Any], **kwargs: Any) -> None:
        """After the last result, whose `stop_reason` may be `interrupted`. Not after an error."""


def overrides(callbacks: Callbacks, hook: str) -> bool:
    return getattr(type(callbacks), hook) is not getattr(Callbacks, hook)


class EpisodeHooks(Callbacks):
    """Calls the episode hooks of several callbacks, in order."""

    def __init__(self, *callbacks: Callbacks) -> None:
        self._callbacks = callbacks

    def on_episode_start(self, **kwargs: Any) -> None:
        for each in self._callbacks:
            each.on_episode_start(**kwargs)

    def on_episode_step(self, **kwargs: Any) -> None:
        for each in self._callbacks:
            each.on_episode_step(**kwargs)

    def on_episode_end(self, **kwargs: Any) -> None:
        for each in self._callbacks:
            each.on_episode_end(**kwargs)
