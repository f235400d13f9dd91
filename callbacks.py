"""Your hooks into training. One that you leave out costs nothing.

on_episode_start(self, *, episode, **kwargs)   after a reset
on_episode_step(self, *, episode, **kwargs)    after each step of each env
on_episode_end(self, *, episode, **kwargs)     after the last step
on_sample_end(self, *, samples, **kwargs)      when a runner has filled its share of a batch
on_train_result(self, *, result, **kwargs)     after each iteration, before it is written

docs/extending.md lists what each argument holds.
"""

from typing import Any

from procgen_kit.api import Callbacks, Episode


class CustomCallbacks(Callbacks):
    def on_episode_end(self, *, episode: Episode, **kwargs: Any) -> None:
        # Procgen says whether the level was won. This becomes custom_metrics/level_complete_mean.
        if "prev_level_complete" in episode.last_info:
            episode.custom_metrics["level_complete"] = episode.last_info["prev_level_complete"]
