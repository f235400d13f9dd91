"""`use_sequential_levels`, which EnvPool accepts but does not act on."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import Space
from numpy.typing import NDArray

from procgen_kit.api import EnvPoolEnvs, Rows, Step, Tree, take, tree_map

LEVELS = 2**31 - 1
_STRIDE = 997
"""In OpenAI's games a win leads to the level whose seed is this much higher."""
_ONLY = np.arange(1)


class SequentialLevels(EnvPoolEnvs):
    """A pool's levels are fixed when it is made, so each follow-on level gets a pool of its own."""

    def __init__(
        self,
        task: str,
        settings: Mapping[str, Any],
        seeds: Sequence[int],
        known_spaces: tuple[Space[Any], Space[Any]],
    ) -> None:
        super().__init__(task, settings, seeds, known_spaces)
        self.make_level = lambda level: EnvPoolEnvs(
            task, {**settings, "num_levels": 1, "start_level": level}, [0], known_spaces
        )
        self.followers: dict[int, EnvPoolEnvs] = {}

    def reset(self, rows: Rows) -> Tree:
        for row in rows.tolist():
            self.followers.pop(row, None)
        return super().reset(rows)

    def simulate(self, actions: Tree, rows: Rows) -> Step:
        follows = np.isin(rows, list(self.followers))
        first, later = np.flatnonzero(~follows), np.flatnonzero(follows)
        parts = [super().simulate(actions[first], rows[first])] if len(first) else []
        parts += [self.followers[rows[at]].simulate(actions[[at]], _ONLY) for at in later]
        joined = tree_map(lambda *arrays: np.concatenate(arrays), *parts)
        step = Step(*take(joined, np.argsort([*first, *later])))

        for at in np.flatnonzero(step.info["prev_level_complete"]):
            level = self.make_level((int(step.info["level_seed"][at]) + _STRIDE) % LEVELS)
            self.followers[int(rows[at])] = level
            step.observations[at] = level.reset(_ONLY)[0]
            step.terminated[at] = step.truncated[at] = False
        return step

    def render(self, row: int) -> NDArray[np.uint8]:
        return self.followers[row].render(0) if row in self.followers else super().render(row)
