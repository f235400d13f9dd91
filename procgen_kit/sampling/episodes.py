"""Batches of whole episodes."""

import numpy as np

from procgen_kit import interruption
from procgen_kit.environments.spaces import zeros
from procgen_kit.learning.batch import Batch
from procgen_kit.learning.config import SamplingConfig
from procgen_kit.sampling.player import Outcome
from procgen_kit.sampling.sampler import Sampler, transitions_of
from procgen_kit.trees import Tree, take, to_tensors, tree_map


class EpisodeSampler(Sampler):
    """Begins episodes until there are enough steps, and finishes all that it began.

    They differ in length, so the batch has one column, in which they stand end to end. Where the
    budget or a signal cuts one short, it ends there as a time-out.
    """

    def _fill(self, steps: int, outcomes: list[Outcome]) -> None:
        player, meter = self.player, self.player.env._meter
        self._moves: list[Tree] = []
        wanted, rows = steps * len(self._rows), self._rows
        player.begin(rows)
        while len(rows := rows[: int(min(len(rows), meter.limit - meter.total))]):
            if interruption.due():
                return
            seen = take(player.observations, rows)
            move = player.move(rows)
            following = take(player.observations, rows)
            row = {"env": rows, "observations": seen, "following": following}
            self._moves.append(transitions_of(move) | row)
            wanted -= len(rows)
            self._count_finished(move.ended, outcomes)
            if wanted <= 0:
                rows = np.setdiff1d(rows, move.ended)
            elif len(move.ended):
                player.begin(move.ended)

    def _take_batch(self) -> Batch | None:
        moves, self._moves = self._moves, []
        if not moves:
            return None
        data = tree_map(lambda *arrays: np.concatenate(arrays), *moves)
        data = take(data, data["env"].argsort(kind="stable"))
        is_last = np.diff(data.pop("env"), append=-1) != 0
        data["truncated"] |= is_last & ~data["terminated"]
        timeouts = take(data.pop("following"), data["truncated"])
        blank = zeros(self.player.env.observation_space, 1)
        data["observations"] = tree_map(lambda *a: np.concatenate(a), data["observations"], blank)
        column = tree_map(lambda array: array[:, None], data)
        return Batch(**to_tensors(column | {"timeout_observations": timeouts}))


def sampler_class(config: SamplingConfig) -> type[Sampler]:
    is_episodic = getattr(config, "batch_mode", None) == "complete_episodes"
    return EpisodeSampler if is_episodic else Sampler
