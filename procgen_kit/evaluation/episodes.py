"""Playing an exact number of episodes in a vector env."""

from collections.abc import Iterator

import numpy as np

from procgen_kit import interruption
from procgen_kit.evaluation.levels import Assigner, assign_nothing
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.sampling.player import Outcome, Player


def play_episodes(
    player: Player, count: int, videos: VideoRecorder, assign: Assigner = assign_nothing
) -> Iterator[Outcome]:
    """Begin exactly `count` episodes, finish every one, and yield them in the order they began.

    Stopping at the first `count` to finish would favour short episodes. An episode that a guarded
    env loses to a fault yields nothing, and is not played again.
    """
    playing: dict[int, int] = {}
    finished: dict[int, Outcome | None] = {}
    free, begun, reported = np.arange(player.env.num_envs), 0, 0
    while reported < count:
        interruption.check()
        if len(free := free[: count - begun]):
            for row in free.tolist():
                assign(row, begun)
                playing[row], begun = begun, begun + 1
            player.begin(free)
            videos.add_frames({row: playing[row] for row in free.tolist()})
        free = player.move(np.array(sorted(playing))).ended
        videos.add_frames(playing)
        for row in free.tolist():
            number = playing.pop(row)
            finished[number] = None if row in player.env._meter.lost else player.outcome(row)
            videos.finish(number)
        while reported in finished:
            if outcome := finished.pop(reported):
                yield outcome
            reported += 1
