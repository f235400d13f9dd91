"""Playing a particular level, which a pool cannot do once it is made."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from procgen_kit.api import EnvPoolEnvs, Rows, Step, Tree, take, tree_map

LEVELS = 2**31 - 1
_ONLY = np.arange(1)


class ChosenLevels(EnvPoolEnvs):
    """Procgen envs that share one pool, but for those sent to a level, which get a pool each."""

    def __init__(
        self,
        task: str,
        settings: Mapping[str, Any],
        seeds: Sequence[int],
        known_spaces: tuple[Space[Any], Space[Any]],
    ) -> None:
        super().__init__(task, settings, seeds, known_spaces)
        # Exploration mode is one fixed level of hard mode, and EnvPool aborts if given another.
        any_level = task.replace("Exploration-", "Hard-")
        self.make_level = lambda level: EnvPoolEnvs(
            any_level, {**settings, "num_levels": 1, "start_level": level}, [0], known_spaces
        )
        self.followers: dict[int, EnvPoolEnvs] = {}
        self.first_level: int = settings["start_level"]
        self.probabilities: Any = None
        self.generator = np.random.default_rng(list(seeds))

    def receive(self, message: Mapping[str, Any]) -> None:
        """`level_probabilities` has the chance of each level from `start_level` on."""
        if message.keys() != {"level_probabilities"}:
            super().receive(message)
        self.probabilities = message["level_probabilities"]

    def enter(self, row: int, level: int) -> Tree:
        """Move env `row` to the start of `level`, and return the first frame."""
        self.followers[row] = self.make_level(level)
        return self.followers[row].reset(_ONLY)[0]

    def reset(self, rows: Rows) -> Tree:
        for row in rows.tolist() if self.followers else ():
            self.followers.pop(row, None)
        if self.probabilities is None:
            return super().reset(rows)
        drawn = self.generator.choice(len(self.probabilities), len(rows), p=self.probabilities)
        self._meter.note_levels(rows, levels := self.first_level + drawn)
        return np.stack(list(map(self.enter, rows.tolist(), levels.tolist())))

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        step = self._step_pools(actions, rows)
        if not step.truncated.any():
            return step
        # EnvPool calls any end on the last permitted step a time-out, even a win.
        won = step.info["prev_level_complete"].astype(bool)
        return step._replace(terminated=step.terminated | won, truncated=step.truncated & ~won)

    def _step_pools(self, actions: Tree, rows: Rows) -> Step:
        if not self.followers:
            return super().simulate(actions, rows)
        follows = np.isin(rows, list(self.followers))
        first, later = np.flatnonzero(~follows), np.flatnonzero(follows)
        parts = [super().simulate(actions[first], rows[first])] if len(first) else []
        parts += [self.followers[rows[at]].simulate(actions[[at]], _ONLY) for at in later]
        joined = tree_map(lambda *arrays: np.concatenate(arrays), *parts)
        return Step(*take(joined, np.argsort([*first, *later])))

    def render(self, row: int) -> NDArray[np.uint8]:
        return self.followers[row].render(0) if row in self.followers else super().render(row)
