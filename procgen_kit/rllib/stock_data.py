"""Keeping RLlib from unpickling the strings inside its offline data."""

from typing import Any

from ray.rllib.offline.offline_prelearner import OfflinePreLearner

from procgen_kit.checkpoints import safe_pickle
from procgen_kit.runtime.ray_internals import arrays_without_pickle, unpickling_with


class SafePreLearner(OfflinePreLearner):
    """Reads offline data as data only. RLlib's compressed columns and episodes hold pickles."""

    def __call__(self, batch: Any) -> Any:
        with unpickling_with(safe_pickle.loads), arrays_without_pickle():
            return super().__call__(batch)
