"""`use_sequential_levels`, which EnvPool accepts but does not act on."""

import numpy as np

from envs.procgen_levels import LEVELS, ChosenLevels
from procgen_kit.api import Rows, Step, Tree

_STRIDE = 997
"""In OpenAI's games a win leads to the level whose seed is this much higher."""


class SequentialLevels(ChosenLevels):
    def simulate(self, actions: Tree, rows: Rows) -> Step:
        step = super().simulate(actions, rows)
        won = np.flatnonzero(step.info["prev_level_complete"])
        if len(won):
            step = step._replace(**{k: getattr(step, k).copy() for k in Step._fields[:4]})
        for at in won:
            level = (int(step.info["level_seed"][at]) + _STRIDE) % LEVELS
            step.observations[at] = self.enter(int(rows[at]), level)
            step.terminated[at] = step.truncated[at] = False
        return step
