"""`run: rllib/<Name>`: the backend of RLlib's own algorithms, and their stand-ins."""

import functools
import warnings
from typing import Any, ClassVar

import torch
from gymnasium import Space
from ray.rllib.algorithms.registry import ALGORITHMS
from ray.rllib.utils.spaces.space_utils import get_base_struct_from_space
from ray.rllib.utils.torch_utils import flatten_inputs_to_1d_tensor
from torch import Tensor, nn

from procgen_kit.environments.spaces import is_image
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, notify, suggest
from procgen_kit.evaluation.backend import Backend, Play, blaming, weights_must_fit
from procgen_kit.evaluation.levels import Assigner
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.learning.policy import Policy, Task
from procgen_kit.rllib.stock_algorithm import StockRun
from procgen_kit.rllib.stock_options import stock_config_class
from procgen_kit.rllib.stock_rollout import StockPlayer, local_runner
from procgen_kit.runtime.workers import silence_ray
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.player import EpisodeTracker


class StockBackend(Backend):
    """Runs one of RLlib's algorithms, which has its own networks, connectors and training loop."""

    max_rollout_envs = 1
    plays_on_gpu = False
    overshoots_budget = True

    def __init__(self, rllib_class: type) -> None:
        self._trainable = type(rllib_class.__name__, (StockRun, rllib_class), {})

    @property
    def trainable(self) -> type:
        return self._trainable

    def try_out(self, trial: Trial, env: VectorEnv) -> None:
        with blaming("config: RLlib refuses it"), torch.no_grad():
            local_runner(trial).stop()
        notify("RLlib's own algorithms can pass timesteps_total by up to one iteration.")

    def make_player(
        self,
        trial: Trial,
        weights: dict[str, Tensor],
        env: VectorEnv,
        device: torch.device,
        callbacks: Callbacks,
        assign: Assigner,
        opponent: tuple[Policy, bool] | None,
    ) -> tuple[nn.Module, Play]:
        tracker = EpisodeTracker(env, trial.config, callbacks)
        tracker.in_evaluation = True
        with weights_must_fit():
            player = StockPlayer(trial, weights, tracker, assign)
        return player.runner.module, player.play

    def load_policy(self, trial: Trial, weights: dict[str, Tensor], env: VectorEnv) -> None:
        """Return None, since an RLModule acts only through RLlib's connectors."""

    def check_exportable(self, trial: Trial, network: Any) -> None:
        if network.is_stateful() or trial.to_dict()["config"]["observation_filter"] != "NoFilter":
            raise InputError("RLlib's policies export only without memory or a filter.")


class StockAlgorithm(Algorithm[Any, Any]):
    """Stands for an RLlib class in the registry. RLlib builds the networks and learns."""

    rllib_class: ClassVar[Any]
    _backend: ClassVar[StockBackend]

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Policy:
        raise InputError("this needs one of the kit's algorithms, not one of RLlib's.")

    @classmethod
    def observations_kept(cls, config: Any) -> int:
        buffer = getattr(config, "replay_buffer_config", None) or {}
        return int(buffer.get("capacity", 0))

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
        logits = module.forward_inference({"obs": observations})["action_dist_inputs"]
        distribution = module.get_inference_action_dist_cls().from_logits(logits)
        return logits, distribution.to_deterministic().sample()


@functools.cache
def stock_algorithm(name: str) -> type[StockAlgorithm]:
    """Return the stand-in for RLlib's algorithm of this name."""
    if name not in ALGORITHMS:
        raise InputError(f"RLlib has no algorithm '{name}'.{suggest(name, ALGORITHMS)}")
    silence_ray()
    with warnings.catch_warnings(action="ignore"):  # DreamerV3 tries out envs as it is imported.
        rllib_class, defaults = ALGORITHMS[name]()
    members = {"config_class": stock_config_class(name, defaults), "rllib_class": rllib_class}
    return type(name, (StockAlgorithm,), members | {"_backend": StockBackend(rllib_class)})
