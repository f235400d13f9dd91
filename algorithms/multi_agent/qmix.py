"""QMIX (Rashid et al., 2018): a team's value as a monotonic mixture of its agents' own."""

from typing import Annotated, Any, ClassVar

import torch
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor, nn

from algorithms.memory.r2d2 import R2D2, RecurrentQConfig, n_step_returns, squash, unsquash
from algorithms.multi_agent.teams import Roster, Sight, TeamOptions, agents_of
from algorithms.q_learning.dqn import GreedyPolicy
from algorithms.q_learning.networks import QHead
from procgen_kit.api import (
    Fixed,
    InputError,
    LstmMemory,
    ReplayOptions,
    Task,
    Tree,
    flatten_time,
    independent_samples,
    over_time,
    register_algorithm,
    tree_map,
)


class QMIXConfig(TeamOptions, RecurrentQConfig):
    n_step: PositiveInt = 1
    grad_clip: PositiveFloat | None = 10
    target_network_update_freq: NonNegativeInt = 4000
    replay_buffer_config: ReplayOptions = ReplayOptions()  # type: ignore[assignment]
    hiddens: list[PositiveInt] = []
    dueling: bool = False
    memory_size: PositiveInt = 64
    value_rescaling: bool = False
    mixing_embed_dim: Annotated[PositiveInt, Fixed()] = 32
    """The width of the mixer's hidden layer."""


class AgentQ(nn.Module):
    def __init__(self, config: QMIXConfig, task: Task, agents: list[int]) -> None:
        super().__init__()
        self.sight = Sight(config, task, agents)
        self.memory = LstmMemory(self.sight.width, config.memory_size)
        width = self.sight.width + config.memory_size
        self.head = QHead(width, [agents_of(task).action_size], config.hiddens, config.dueling)

    def forward(self, rows: Tree, state: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
        features = over_time(self.sight, rows)
        recalled, state = self.memory(features, state, starts)
        return self.head(torch.cat([recalled, features], -1))[..., 0, :, 0], state


class Mixer(nn.Module):
    """The mixing network. A hypernetwork makes its non-negative weights from the state."""

    def __init__(self, task: Task, agents: int, hidden: int) -> None:
        super().__init__()
        self.encoder, width = task.for_state().make_encoder()
        self._sizes = [agents * hidden, hidden, hidden, 1]
        self.weights = nn.Linear(width, sum(self._sizes))

    def forward(self, q: Tensor, state: Tensor) -> Tensor:
        """Mix the agents' values `[batch, agent]` into the team's, `[batch]`."""
        first, bias, second, value = self.weights(self.encoder(state)).split(self._sizes, -1)
        mixed = (q[..., None] * first.abs().view(*q.shape, -1)).sum(1) + bias
        total: Tensor = (nn.functional.elu(mixed) * second.abs()).sum(-1) + value[:, 0]
        return total


class MixingPolicy(GreedyPolicy):
    def __init__(self, config: QMIXConfig, task: Task) -> None:
        super().__init__(config, task)
        self.roster = roster = Roster(config, task)
        self.agents = roster.team(lambda agents: AgentQ(config, task, agents))
        self.mixer = Mixer(task, roster.count, config.mixing_embed_dim)
        self._memory_size = config.memory_size

    def initial_state(self, env_indices: Tensor) -> Tree:
        return self.roster.ids.new_zeros(len(env_indices), self.roster.count, 2, self._memory_size)

    def unroll(self, data: Tree, state: Tensor) -> tuple[Tensor, Tensor]:
        """Values `[sequence, time, agent, option]`, and the last state."""
        joint, count = data["observations"], self.roster.count
        shape = joint["present"].shape
        rows = self.roster.own_rows(flatten_time(joint))
        rows = tree_map(lambda part: part.unflatten(0, shape).transpose(1, 2).flatten(0, 1), rows)
        starts = data["starts"].repeat_interleave(count, 0)
        q, state = self.agents(rows["members"][:, 0], rows, state.flatten(0, 1), starts)
        return self.roster.by_agent(q).transpose(1, 2), self.roster.by_agent(state)

    def mix(self, q: Tensor, actions: Tensor, joint: Tree) -> Tensor:
        """Return the team's value of `actions`, `[sequence, time]`. Absent agents add nothing."""
        chosen = q.gather(-1, actions[..., None])[..., 0] * joint["present"]
        return over_time(lambda pair: self.mixer(*pair), (chosen, joint["state"]))  # type: ignore[no-any-return]

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        raise NotImplementedError("this policy has a state, so acts by act_with_state")

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        joint = tree_map(lambda part: part[:, None], observations)
        starts = torch.zeros_like(joint["present"][..., 0])
        q, after = self.unroll({"observations": joint, "starts": starts}, state)
        each = legal(q, joint).flatten(0, 2)[:, None]  # Each agent explores on its own.
        actions = self.choose(each, self.epsilon, explore).view(len(q), -1)
        return actions, {"state": state.half()}, after


def legal(q: Tensor, joint: Tree) -> Tensor:
    return q.masked_fill(~joint["action_masks"], -torch.inf)


@register_algorithm("QMIX")
class QMIX(R2D2[Any]):
    """Recurrent Q-learning for a team, whose reward is the mean of its agents'."""

    config_class: ClassVar[Any] = QMIXConfig
    policy_class: ClassVar[type[MixingPolicy]] = MixingPolicy

    @classmethod
    def make_policy(cls, config: QMIXConfig, task: Task) -> Any:
        if task.action_space.dtype.kind == "f":  # type: ignore[union-attr]
            raise InputError("this algorithm needs discrete actions. MAPPO and MASAC take boxes.")
        return cls.policy_class(config, task)

    @independent_samples
    def next_values(self, data: Tree, best: Tensor) -> Tensor:
        values: Tensor = self.target.module.mix(data["target_outputs"], best, data["observations"])
        return values

    @independent_samples
    @torch.no_grad()
    def targets(self, data: Tree, q: Tensor) -> Tensor:
        config = self.config
        judged = q if config.double_q else data["target_outputs"]
        values = self.next_values(data, legal(judged, data["observations"]).argmax(-1))
        values = unsquash(values) if config.value_rescaling else values
        as_team = data | {"rewards": data["rewards"].mean(-1)}
        targets = n_step_returns(as_team, values, config.gamma, config.n_step)
        return squash(targets) if config.value_rescaling else targets

    @independent_samples
    def losses(self, policy: Any, data: Tree, q: Tensor, targets: Tensor, errors: Tensor) -> Tensor:
        """Return the loss of each step, `[sequence, time]`."""
        return errors.square()

    @independent_samples
    def loss(self, policy: Any, data: Tree) -> tuple[Tensor, dict[str, Tensor]]:
        q, _ = policy.unroll(data, data["state"])
        total, targets = policy.mix(q, data["actions"], data["observations"]), self.targets(data, q)
        errors = (total - targets) * data["counts"]
        return (data["shares"] * self.losses(policy, data, q, targets, errors)).mean() / 2, {
            "q_mean": total[:, 0].mean(),
            "errors": errors.detach().abs().sum(1) / data["counts"].sum(1),
        }
