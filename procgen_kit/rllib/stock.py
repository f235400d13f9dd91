"""`run: rllib/<Name>`: the stand-in through which the kit reaches one of RLlib's algorithms."""

import functools
import warnings
from typing import Any, ClassVar

from ray.rllib.algorithms.registry import ALGORITHMS
from torch import Tensor

from procgen_kit.errors import InputError, suggest
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.rllib.stock_options import stock_config_class
from procgen_kit.rllib.stock_rollout import StockPlayer, local_runner
from procgen_kit.runtime.workers import silence_ray
from procgen_kit.sampling.player import EpisodeTracker


class StockAlgorithm(Algorithm[Any, Any]):
    """Stands for an RLlib class in the registry. RLlib builds the networks and learns."""

    rllib_class: ClassVar[Any]

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Policy:
        raise InputError("this needs one of the kit's algorithms, not one of RLlib's.")

    @classmethod
    def observations_kept(cls, config: Any) -> int:
        buffer = getattr(config, "replay_buffer_config", None) or {}
        return int(buffer.get("capacity", 0))

    @staticmethod
    def make_player(
        trial: Trial, weights: dict[str, Tensor], episodes: EpisodeTracker
    ) -> StockPlayer:
        """Return what plays these weights through RLlib's own connectors."""
        return StockPlayer(trial, weights, episodes)

    @staticmethod
    def try_out(trial: Trial) -> None:
        """Have RLlib validate the config, and build the env and the network once."""
        local_runner(trial).stop()


@functools.cache
def stock_algorithm(name: str) -> type[StockAlgorithm]:
    """Return the stand-in for RLlib's algorithm of this name."""
    if name not in ALGORITHMS:
        raise InputError(f"RLlib has no algorithm '{name}'.{suggest(name, ALGORITHMS)}")
    silence_ray()
    with warnings.catch_warnings(action="ignore"):  # DreamerV3 tries out envs as it is imported.
        rllib_class, defaults = ALGORITHMS[name]()
    members = {"config_class": stock_config_class(name, defaults), "rllib_class": rllib_class}
    return type(name, (StockAlgorithm,), members)
