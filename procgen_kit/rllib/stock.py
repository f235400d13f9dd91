"""`run: rllib/<Name>`: the stand-in through which the kit reaches one of RLlib's algorithms."""

import functools
import warnings
from typing import Any, ClassVar

from gymnasium import Space
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space
from ray.rllib.utils.torch_utils import flatten_inputs_to_1d_tensor
from torch import Tensor

from procgen_kit.environments.spaces import is_image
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
    def choose(module: Any, space: Space[Any], observations: Any) -> tuple[Tensor, Tensor]:
        """Return an RLModule's logits and greedy actions, in a form that can be exported."""
        if module.observation_space.shape != space.shape:
            parts = get_base_struct_from_space(space)
            observations = flatten_inputs_to_1d_tensor(observations, parts)
        elif is_image(space) and not is_image(module.observation_space):
            observations = observations.float() / 128 - 1
        if hasattr(module, "compute_q_values"):
            q = module.compute_q_values({"obs": observations})["qf_preds"]
            return q, q.argmax(-1)
        logits = module._forward({"obs": observations})["action_dist_inputs"]
        distribution = module.get_inference_action_dist_cls().from_logits(logits)
        return logits, distribution.to_deterministic().sample()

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
