"""Making an experiment's env play a referee's games in place of EnvPool's."""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from procgen_kit.environments import pools
from procgen_kit.environments.pools import import_envpool
from procgen_kit.grading.referee import ScoringDone


@contextlib.contextmanager
def refereed(referee: Any) -> Iterator[None]:
    """Within the block, new pools are the referee's. The block ends when scoring is done.

    `referee` is a `Referee`, or a `RemoteReferee` that reaches one in the grader's process.
    """
    with (
        mock.patch.object(pools, "import_envpool", return_value=_EnvPool(referee)),
        contextlib.suppress(ScoringDone),
    ):
        yield


class _EnvPool:
    """The `envpool.registration` module, except for how it makes a pool."""

    def __init__(self, referee: Any) -> None:
        self._referee = referee

    def make_gymnasium(
        self, task: str, num_envs: int, num_threads: int, seed: object, **settings: Any
    ) -> "_Pool":
        number = self._referee.make(task, settings)
        return _Pool(self._referee, number, settings.get("channel_first", True))

    def __getattr__(self, name: str) -> Any:
        return getattr(import_envpool(), name)


class _Pool:
    """The part of an EnvPool pool that `EnvPoolEnvs` uses."""

    observation_space = None

    def __init__(self, referee: Any, number: int, channel_first: bool) -> None:
        self._referee, self._number = referee, number
        self._axes = (0, 3, 1, 2) if channel_first else (0, 1, 2, 3)

    def reset(self, rows: Any) -> tuple[Any, ...]:
        frames, info = self._referee.reset(self._number, rows.tolist())
        return frames.transpose(self._axes), info

    def step(self, actions: Any, rows: Any) -> tuple[Any, ...]:
        chosen = np.asarray(actions, np.int64).ravel().tolist()
        frames, *rest = self._referee.step(self._number, rows.tolist(), chosen)
        return frames.transpose(self._axes), *rest

    def close(self) -> None:
        self._referee.close(self._number)
