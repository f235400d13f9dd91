"""Keeping RLlib from unpickling the strings inside its stored state and its offline data."""

import functools
import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
from ray.rllib.offline.offline_prelearner import OfflinePreLearner

from procgen_kit.checkpoints import safe_pickle
from procgen_kit.errors import InputError


@contextmanager
def arrays_without_pickle() -> Iterator[None]:
    """Override the `np.load(allow_pickle=True)` with which RLlib decodes filters and spaces."""
    load = functools.partial(np.load, allow_pickle=False)

    def load_array(file: Any, **_: Any) -> Any:
        try:
            return load(file)
        except ValueError:
            raise InputError(
                "holds an array that is not plain data, so it was not loaded."
            ) from None

    with mock.patch.object(np, "load", load_array):
        yield


class SafePreLearner(OfflinePreLearner):
    """Reads offline data as data only. RLlib's compressed columns and episodes hold pickles."""

    def __call__(self, batch: Any) -> Any:
        decoders = ["ray.rllib.utils.compression"]
        decoders += ["msgpack_numpy"] if importlib.util.find_spec("msgpack_numpy") else []
        with ExitStack() as stack:
            for module in decoders:
                restricted = SimpleNamespace(loads=safe_pickle.loads)
                stack.enter_context(mock.patch(f"{module}.pickle", restricted))
            stack.enter_context(arrays_without_pickle())
            return super().__call__(batch)
