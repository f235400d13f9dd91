"""What runs an algorithm: the kit's own engine, or RLlib for `run: rllib/<Name>`.

The rest of the kit reaches either through `Backend`. RLlib's is in `rllib/stock.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from procgen_kit.environments.spaces import examples
from procgen_kit.environments.vector_env import VectorEnv
from procgen_kit.errors import InputError, RunError, describe
from procgen_kit.evaluation.episodes import play_episodes
from procgen_kit.evaluation.levels import Assigner
from procgen_kit.evaluation.versus import Versus
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.experiment.trial import Trial
from procgen_kit.learning.actor_critic import ActorCritic
from procgen_kit.learning.algorithm import Algorithm
from procgen_kit.learning.policy import Policy
from procgen_kit.sampling.callbacks import Callbacks
from procgen_kit.sampling.player import Outcome, Player
from procgen_kit.trees import to_tensors

Play = Callable[[int, VideoRecorder], Iterator[Outcome]]
"""Plays so many episodes, and yields their outcomes in the order in which they began."""


class Backend(ABC):
    """Builds, checks and plays the algorithms of one implementation."""

    max_rollout_envs: ClassVar[int]
    """The number of envs that a rollout can step at once."""
    plays_on_gpu: ClassVar[bool]
    overshoots_budget: ClassVar[bool]
    """Whether training can pass `timesteps_total`, by up to one iteration."""

    @property
    def trainable(self) -> type | None:
        """The Tune trainable that has its training loop, or None if `Trainer` trains it."""
        return None

    def check_device(self, run: str, device: torch.device) -> None:
        """Raise an InputError if the algorithm called `run` cannot play on this device."""
        if device.type != "cpu" and not self.plays_on_gpu:
            raise InputError(f"{run} is RLlib's own algorithm, which plays on the CPU.")

    @abstractmethod
    def try_out(self, trial: Trial, env: VectorEnv) -> None:
        """Build the trial's networks for `env` once, and raise an InputError if that fails."""

    @abstractmethod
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
        """Return the network with these weights, and the function that plays it in `env`.

        `assign` chooses each episode's level. `opponent` is a policy and whether it explores.
        """

    @abstractmethod
    def load_policy(
        self, trial: Trial, weights: dict[str, Tensor], env: VectorEnv
    ) -> Policy | None:
        """Return a policy that acts step by step, or None if only `make_player` can play it."""

    @abstractmethod
    def check_exportable(self, trial: Trial, network: Any) -> None:
        """Raise an InputError if the network that `make_player` returned cannot be exported."""


class KitBackend(Backend):
    """Runs a subclass of `Algorithm`, whether shipped or the user's."""

    max_rollout_envs = 16
    plays_on_gpu = True
    overshoots_budget = False

    def try_out(self, trial: Trial, env: VectorEnv) -> None:
        config, space = trial.config, env.observation_space
        with blaming(f"config.model: the network fails on observations {space}"), torch.no_grad():
            policy = trial.make_policy(space, env.action_space)
            observations = to_tensors(examples(space, 2))
            if (state := policy.initial_state(torch.arange(2))) is None:
                policy.act(observations, config.explore)
            else:
                policy.act_with_state(observations, state, config.explore)
        is_pure = state is None and isinstance(policy, ActorCritic)
        is_pure &= env.action_space.shape is not None
        if getattr(config, "cuda_graphs", False) and not is_pure:
            raise InputError(
                "config.cuda_graphs: is for PPO and its kin, without memory or hybrid actions."
            )
        with blaming(f"{trial.experiment.run} cannot be set up"):
            algorithm = trial.algorithm(config, policy, torch.device("cpu"))
            if message := algorithm.message_for_envs():
                env.receive(message)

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
        policy = load_policy(trial, weights, env)
        acting = Versus(policy, *opponent) if opponent else policy
        player = Player(env, acting.to(device), trial.config, device, callbacks)
        player.in_evaluation = True
        return policy, partial(play_episodes, player, assign=assign)

    def load_policy(self, trial: Trial, weights: dict[str, Tensor], env: VectorEnv) -> Policy:
        return load_policy(trial, weights, env)

    def check_exportable(self, trial: Trial, network: Any) -> None:
        if type(network).forward is nn.Module.forward and not hasattr(network, "memory"):
            raise InputError(f"{trial.experiment.run} has no network to export.")


def backend_of(algorithm: type[Algorithm[Any, Any]]) -> Backend:
    """Return the backend that runs this class. A stand-in for RLlib's names its own."""
    return getattr(algorithm, "_backend", None) or KitBackend()


def load_policy(trial: Trial, weights: dict[str, Tensor], env: VectorEnv) -> Policy:
    """Return the trial's policy for `env`, with a copy of these weights."""
    policy = trial.make_policy(env.observation_space, env.action_space)
    with weights_must_fit():
        policy.load_state_dict(weights)
    policy.prepare_rollout()
    return policy


@contextmanager
def weights_must_fit() -> Iterator[None]:
    """Turn the error of a `load_state_dict` within the block into an InputError."""
    try:
        yield
    except RuntimeError as error:
        raise InputError(
            "the weights do not fit. The model, the observation filter or the env's spaces differ"
            f" from those in training. {error}"
        ) from None


@contextmanager
def blaming(part: str) -> Iterator[None]:
    """Turn an unexpected exception within the block into an InputError that begins with `part`."""
    try:
        yield
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"{part}: {describe(error)}") from None
