"""Deep Q-learning (Mnih et al., 2015), with the extensions that Rainbow gathers as options."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

import torch
from pydantic import PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.q_learning.networks import NoisyLinear, QHead, choices_in, of_actions, project
from procgen_kit.api import (
    ExploringPolicy,
    Fixed,
    OffPolicyAlgorithm,
    OffPolicyConfig,
    Optimizer,
    Options,
    Schedule,
    Target,
    Task,
    Tree,
    independent_samples,
    register_algorithm,
    value_at,
)


class QLearningConfig(OffPolicyConfig):
    """The options that DQN and R2D2 share."""

    grad_clip: PositiveFloat | None = 40
    epsilon: Schedule = [(0, 1.0), (10_000, 0.05)]
    """The chance of an exploring action, or a schedule."""
    exploration: Literal["uniform", "multinomial"] = "uniform"
    """An exploring action is drawn uniformly, or from the softmax of its values."""
    double_q: bool = True
    """The online network picks the next action, and the target network values it."""
    dueling: Annotated[bool, Fixed()] = True
    """Learn a state's value and its actions' advantages in separate streams."""
    hiddens: Annotated[list[PositiveInt], Fixed()] = [256]
    """The hidden layers of the head, after the model."""


class SupportOptions(Options):
    num_atoms: Annotated[PositiveInt, Fixed()] = 1
    """Above 1, learn a distribution of returns on so many points."""
    v_min: Annotated[float, Fixed()] = -10
    """The lowest of those points."""
    v_max: Annotated[float, Fixed()] = 10
    """The highest."""

    @model_validator(mode="after")
    def _support_is_a_range(self) -> Self:
        if self.v_min >= self.v_max:
            raise ValueError("v_min should be below v_max")
        return self


class DQNConfig(SupportOptions, QLearningConfig):
    noisy: Annotated[bool, Fixed()] = False
    """Explore by noise on the head's weights."""
    sigma0: PositiveFloat = 0.5
    """The first size of that noise."""


def epsilon_exponents(envs: Tensor, spread: float, num_envs: int) -> Tensor:
    """Return the power `[env, 1]` to which each numbered env raises ε (Horgan et al., 2018)."""
    return 1 + spread / max(1, num_envs - 1) * envs[:, None].float()


class GreedyPolicy(ExploringPolicy):
    """Takes the best action, except with the chance ε."""

    head: QHead

    def __init__(self, config: QLearningConfig, task: Task) -> None:
        super().__init__(config, task)
        self.choices = choices_in(task.action_space)
        self.schedule, self.is_multinomial = config.epsilon, config.exploration == "multinomial"

    @property
    def epsilon(self) -> float:
        return value_at(self.schedule, int(self.timesteps))

    def choose(self, q: Tensor, epsilon: float | Tensor, explore: bool) -> Tensor:
        """Actions `[batch, branch]` for values `[batch, branch, option]`. -inf bars an option."""
        best = q.argmax(-1)
        if not explore:
            return best
        noise = torch.rand_like(q)
        if is_warming_up := self.is_warming_up:
            epsilon = 1
        if self.is_multinomial and not is_warming_up:
            noise = q - (-noise.log()).log()
        explores = torch.rand(len(q), 1, device=q.device) < epsilon
        return torch.where(explores, noise.masked_fill(q.isneginf(), -torch.inf).argmax(-1), best)


class QPolicy(GreedyPolicy):
    support: Tensor

    def __init__(self, config: DQNConfig, task: Task) -> None:
        super().__init__(config, task)
        self.encoder, width = task.make_encoder()
        sigma0, atoms = config.sigma0 if config.noisy else None, config.num_atoms
        self.head = QHead(width, self.choices, config.hiddens, config.dueling, atoms, sigma0)
        self.noisy_layers = [each for each in self.head.modules() if isinstance(each, NoisyLinear)]
        support = torch.linspace(config.v_min, config.v_max, atoms)
        self.register_buffer("support", support, persistent=False)

    def outputs(self, observations: Tree) -> Tensor:
        """`[batch, branch, option, atom]`: a value, or the logits of its distribution."""
        outputs: Tensor = self.head(self.encoder(observations))
        return outputs

    def q_values(self, outputs: Tensor) -> Tensor:
        is_scalar = outputs.shape[-1] == 1
        return self.head.masked(
            outputs[..., 0] if is_scalar else outputs.softmax(-1) @ self.support
        )

    def legal_q_values(self, observations: Tree) -> Tensor:
        """Return the Q-values `[batch, branch, option]`, with -inf for each illegal action."""
        return self.masking.q_values(self.q_values(self.outputs(observations)), observations)

    def forward(self, observations: Tree) -> Tensor:
        return self.legal_q_values(observations).flatten(1)

    def draw_noise(self, is_on: bool = True) -> None:
        for layer in self.noisy_layers:
            layer.draw_noise(is_on)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        self.draw_noise(explore)
        return self.choose(self.legal_q_values(observations), self.epsilon, explore), {}

    def inspect(self, observations: Tree, state: Tree) -> dict[str, Tensor]:
        self.draw_noise(False)
        q = self.legal_q_values(observations)
        return {"action_values": q.flatten(1), "values": q.amax(-1).mean(-1)}


ConfigT = TypeVar("ConfigT", bound=DQNConfig)


@register_algorithm("DQN")
class DQN(OffPolicyAlgorithm[ConfigT, QPolicy]):
    """Deep Q-learning: double, dueling and n-step, for discrete and multi-discrete actions."""

    config_class: ClassVar[Any] = DQNConfig
    supports_action_masks = True

    def __init__(self, config: ConfigT, policy: QPolicy, device: torch.device) -> None:
        super().__init__(config, policy, device)
        self.optimizer, self.target = Optimizer(policy, config), Target(policy)

    @classmethod
    def make_policy(cls, config: ConfigT, task: Task) -> QPolicy:
        return QPolicy(config, task)

    def update(self, data: dict[str, Tree]) -> Tensor | None:
        self.policy.draw_noise()
        self.target.module.draw_noise()
        data["targets"] = self.targets(data)
        return self.optimizer.step(self.loss, data)

    @torch.no_grad()
    def targets(self, data: Tree) -> Tensor:
        """Return the TD targets, `[batch, atom]`. Action branches share the mean of theirs."""
        policy, seen = self.policy, data["next_observations"]
        outputs = self.target.module.outputs(seen)
        judged = policy.outputs(seen) if self.config.double_q else outputs
        best = of_actions(
            outputs, policy.masking.q_values(policy.q_values(judged), seen).argmax(-1)
        )
        if self.config.num_atoms == 1:
            return torch.addcmul(data["rewards"][:, None], data["discounts"][:, None], best.mean(1))
        return project(best.softmax(-1).mean(1), policy.support, data["rewards"], data["discounts"])

    @independent_samples
    def loss(self, policy: QPolicy, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        taken = of_actions(policy.outputs(data["observations"]), data["actions"])
        targets = data["targets"][:, None].expand_as(taken)
        if self.config.num_atoms == 1:
            losses = nn.functional.huber_loss(taken, targets, reduction="none").mean((1, 2))
            q, errors = taken.detach(), (taken.detach() - targets).abs().mean((1, 2))
        else:
            logs = taken.log_softmax(-1)
            losses = errors = -(targets * logs).sum(-1).mean(1)
            q = logs.detach().exp() @ policy.support
        return (data["weights"] * losses).mean(), {"q_mean": q.mean(), "errors": errors}

    def summarize(self) -> dict[str, float]:
        return super().summarize() | {"epsilon": self.policy.epsilon}
