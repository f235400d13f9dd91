"""Recurrent replay DQN (Kapturowski et al., 2019)."""

from typing import Annotated, Any, ClassVar, TypeVar

import torch
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt
from torch import Tensor

from algorithms.q_learning.dqn import GreedyPolicy, QLearningConfig, epsilon_exponents
from algorithms.q_learning.networks import QHead, of_actions
from procgen_kit.api import (
    Added,
    Fixed,
    LstmMemory,
    Memory,
    OffPolicyAlgorithm,
    Optimizer,
    PrioritizedOptions,
    Replay,
    Schedule,
    Slots,
    Target,
    Task,
    Tree,
    independent_samples,
    over_time,
    register_algorithm,
    take,
    tree_map,
)

_RESCALING_EPSILON = 1e-3
_PRIORITY_ETA = 0.9
"""A sequence's priority is this much of its largest TD error, and the rest of their mean."""


class RecurrentQConfig(QLearningConfig):
    train_batch_size: PositiveInt = 32
    """Sequences in each minibatch that is drawn from replay."""
    n_step: PositiveInt = 5
    replay_buffer_config: PrioritizedOptions = PrioritizedOptions()
    hindsight: None = None
    sequence_length: PositiveInt = 20
    """The steps of a sequence that are learnt from. Sequences overlap by half."""
    burn_in: NonNegativeInt = 10
    """Earlier steps that only warm the memory up, without a gradient."""
    memory_size: Annotated[PositiveInt, Fixed()] = 256
    """The width of the memory."""
    value_rescaling: Annotated[bool, Fixed()] = True
    """Learn about the square root of the values, so that rewards need no clipping."""

    @property
    def reach(self) -> int:
        return self.burn_in + self.sequence_length + self.n_step

    @property
    def lookahead(self) -> int:
        return self.sequence_length + self.n_step - 1


class PerEnvEpsilonConfig(RecurrentQConfig):
    """The options of a recurrent Q-learner whose envs each have their own ε, as in Ape-X."""

    num_envs_per_env_runner: PositiveInt = 8
    epsilon: Schedule = 0.4
    """The first env's chance of an exploring action, or a schedule."""
    epsilon_spread: Annotated[NonNegativeFloat, Added(before=0)] = 7
    """The last env's is that to the power of one plus this, and the others lie between."""


class R2D2Config(PerEnvEpsilonConfig):
    residual: Annotated[bool, Fixed()] = False
    """Also give the head the model's features, past the LSTM."""


def squash(values: Tensor) -> Tensor:
    """Apply the invertible value rescaling of Pohlen et al., 2018."""
    return values.sign() * ((values.abs() + 1).sqrt() - 1) + _RESCALING_EPSILON * values


def unsquash(values: Tensor) -> Tensor:
    lifted = values.abs() + 1 + _RESCALING_EPSILON
    # The paper's form subtracts two numbers that are nearly equal, and loses precision.
    root = 2 * lifted / ((1 + 4 * _RESCALING_EPSILON * lifted).sqrt() + 1)
    return values.sign() * (root.square() - 1)


def n_step_returns(data: Tree, values: Tensor, gamma: float | Tensor, steps: int) -> Tensor:
    """Return the n-step returns, `[sequence, time]`, which are shorter at a sequence's end."""
    goes_on, returns = data["has_step"].clone(), values
    goes_on[:, -1] = False
    for _ in range(steps):
        ahead = gamma * returns.roll(-1, 1) * ~data["terminated"]
        returns = torch.where(goes_on, data["rewards"] + ahead, values)
    return returns


class RecurrentQPolicy(GreedyPolicy):
    """Its state is the memory's, and the power to which each env raises ε."""

    stores_state: ClassVar[bool] = True

    def __init__(self, config: RecurrentQConfig, task: Task) -> None:
        super().__init__(config, task)
        self.encoder, self.width = task.make_encoder()
        self.memory, self.residual = self.make_memory(config), getattr(config, "residual", False)
        width = self.memory.width + self.residual * self.width
        self.head = QHead(width, self.choices, config.hiddens, config.dueling)
        self._spread, self._num_envs = getattr(config, "epsilon_spread", 0), config.num_envs

    def make_memory(self, config: Any) -> Memory:
        return LstmMemory(self.width, config.memory_size)

    def features(self, data: Tree) -> Tensor:
        features: Tensor = over_time(self.encoder, data["observations"])
        return features

    def unroll(self, data: Tree, state: Tree) -> tuple[Tensor, Tree]:
        """`QHead`'s outputs for `[sequence, time]`, and the last state."""
        features = self.features(data)
        recalled, state = self.memory(features, state, data.get("starts"))
        return self.head(torch.cat([recalled, features], -1) if self.residual else recalled), state

    def initial_state(self, env_indices: Tensor) -> Tree:
        exponents = epsilon_exponents(env_indices, self._spread, self._num_envs)
        return {"memory": self.memory.initial_state(len(env_indices)), "exponents": exponents}

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        raise NotImplementedError("this policy has a state, so acts by act_with_state")

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        return self.step({"observations": observations}, state, explore)

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        return self.inspect_step({"observations": observations}, state)

    def inspect_step(self, data: Tree, state: Tree) -> dict[str, Tensor]:
        q, _ = self.legal_q_values(data, state)
        return {"action_values": q.flatten(1), "values": q.amax(-1).mean(-1)}

    def legal_q_values(self, data: Tree, state: Tree) -> tuple[Tensor, Tree]:
        """Return one step's Q-values, with -inf for each illegal action, and the next memory."""
        outputs, after = self.unroll(tree_map(lambda part: part[:, None], data), state["memory"])
        q = self.head.masked(outputs[:, 0, ..., 0])
        return self.masking.q_values(q, data["observations"]), after

    def step(self, data: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        q, after = self.legal_q_values(data, state)
        epsilon = torch.pow(self.epsilon, state["exponents"])
        actions = self.choose(q, epsilon, explore)
        extras = {"state": state["memory"].half()} if self.stores_state else {}
        return actions, extras, state | {"memory": after}


ConfigT = TypeVar("ConfigT", bound=RecurrentQConfig)


@register_algorithm("R2D2")
class R2D2(OffPolicyAlgorithm[ConfigT, RecurrentQPolicy]):
    """DQN with an LSTM, on replayed sequences that start from their stored state."""

    config_class: ClassVar[Any] = R2D2Config
    supports_action_masks = True

    def __init__(self, config: ConfigT, policy: RecurrentQPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer, self.target = Optimizer(policy, config), Target(policy)

    @classmethod
    def make_policy(cls, config: ConfigT, task: Task) -> RecurrentQPolicy:
        return RecurrentQPolicy(config, task)

    @property
    def steps_per_update(self) -> int:
        return self.config.train_batch_size * self.config.sequence_length

    def make_replay(self, frames: int) -> Replay:
        stride = -(-self.config.sequence_length // 2)
        return Replay(self.config.replay_buffer_config, frames, stride, self.config.burn_in)

    def read(self, slots: Slots) -> dict[str, Tree]:
        config = self.config
        return self.replay.sequences(slots, config.sequence_length + config.n_step, config.burn_in)

    @independent_samples
    def gammas(self, data: Tree) -> float | Tensor:
        return self.config.gamma

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        weights, stored = data.pop("weights"), data.pop("state", None)
        first = self.policy.memory.initial_state(len(weights)) if stored is None else stored.float()
        warm_up, data = (take(data, (slice(None), part)) for part in _halves(self.config.burn_in))
        with torch.no_grad():
            state, target_state = (
                network.unroll(warm_up, first)[1] if self.config.burn_in else first
                for network in (self.policy, self.target.module)
            )
            outputs = self.target.module.unroll(data, target_state)[0]
        counts = data["has_step"].clone()
        counts[:, self.config.sequence_length :] = False
        shares = counts * weights[:, None] / counts.float().mean()
        more = {"state": state, "target_outputs": outputs, "counts": counts, "shares": shares}
        return self.optimizer.step(self.loss, data | more)

    @independent_samples
    def loss(self, policy: RecurrentQPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        config, (outputs, _) = self.config, policy.unroll(data, data["state"])
        with torch.no_grad():
            judged = outputs if config.double_q else data["target_outputs"]
            judged = policy.head.masked(judged[..., 0])
            best = policy.masking.q_values(judged, data["observations"]).argmax(-1)
            values = of_actions(data["target_outputs"], best).mean((-2, -1))
            values = unsquash(values) if config.value_rescaling else values
            targets = n_step_returns(data, values, self.gammas(data), config.n_step)
            targets = squash(targets) if config.value_rescaling else targets
        q = of_actions(outputs, data["actions"])[..., 0]
        errors = (q - targets[..., None]) * data["counts"][..., None]
        sizes = errors.detach().abs().mean(-1)
        mean_size = sizes.sum(1) / data["counts"].sum(1)
        return (data["shares"] * errors.square().mean(-1)).mean() / 2, {
            "q_mean": q[:, 0].mean(),
            "errors": mean_size.lerp(sizes.amax(1), _PRIORITY_ETA),
        }

    def summarize(self) -> dict[str, float]:
        return super().summarize() | {"epsilon": self.policy.epsilon}


def _halves(burn_in: int) -> tuple[slice, slice]:
    return slice(burn_in), slice(burn_in, None)
