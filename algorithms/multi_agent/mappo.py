"""Multi-agent PPO (Yu et al., 2022): an agent acts on its own view, and is judged on the state."""

from typing import Any, ClassVar

import torch
from pydantic import model_validator
from torch import Tensor, nn

from algorithms.multi_agent.teams import (
    MASKED,
    CentralCritic,
    Roster,
    Sight,
    TeamOptions,
    agents_of,
)
from algorithms.policy_gradient.ppo import PPO, PPOConfig
from procgen_kit.api import (
    Batch,
    Categorical,
    Gaussian,
    Policy,
    Task,
    Tree,
    ValueHead,
    flatten_time,
    generalized_advantages,
    register_algorithm,
    take,
)


class MAPPOConfig(TeamOptions, PPOConfig):
    @model_validator(mode="after")
    def _minibatch_fits(self) -> Any:
        """Replaces PPO's check, since a minibatch counts the steps of every agent."""
        return self


class Actor(nn.Module):
    """The parameters of an agent's distribution, in which masked actions cannot happen."""

    def __init__(self, options: TeamOptions, task: Task, agents: list[int]) -> None:
        super().__init__()
        space = agents_of(task)
        self.sight = Sight(options, task, agents)
        self.head = nn.Linear(self.sight.width, space.action_size)
        nn.init.orthogonal_(self.head.weight, gain=0.01)
        nn.init.zeros_(self.head.bias)
        self.log_std = None if space.is_discrete else nn.Parameter(torch.zeros(space.action_size))

    def forward(self, rows: Tree) -> Tensor:
        outputs: Tensor = self.head(self.sight(rows))
        masks = rows["action_masks"]
        if self.log_std is None:
            return outputs.masked_fill(~masks, MASKED)
        return torch.cat([outputs * masks, self.log_std * masks], -1)


class TeamActorCritic(Policy):
    """Called on a `Roster`'s rows, as `ActorCritic` is on observations."""

    def __init__(self, config: MAPPOConfig, task: Task) -> None:
        super().__init__()
        self.roster, self.temperature = Roster(config, task), config.temperature
        space = self.roster.space
        self.distribution = (Categorical if space.is_discrete else Gaussian)(space.action_size)
        self.actors = self.roster.team(lambda agents: Actor(config, task, agents))
        self.critics = self.roster.team(lambda _: CentralCritic(task, 1))
        self.value_head = ValueHead(1)

    def values(self, rows: Tree) -> Any:
        return self.value_head(self.critics(rows["members"], rows))

    def forward(self, rows: Tree) -> tuple[Tensor, Tensor]:
        return self.actors(rows["members"], rows), self.values(rows)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        return self.choose(self.roster.own_rows(observations), explore)

    def choose(self, rows: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        parameters, distribution = self.actors(rows["members"], rows), self.distribution
        if self.temperature != 1:
            parameters = distribution.tempered(parameters, self.temperature)
        actions = (distribution.sample if explore else distribution.mode)(parameters)
        by_agent = self.roster.by_agent
        return by_agent(actions), {"action_parameters": by_agent(parameters)}


@register_algorithm("MAPPO")
class MAPPO(PPO):
    """PPO for several agents, with critics that see the state."""

    config_class: ClassVar[Any] = MAPPOConfig
    policy: Any

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Any:
        return TeamActorCritic(config, task)

    def members(self, batch: Batch) -> Tensor:
        """`[time, env, agent]`: the network that took each step."""
        return self.policy.roster.members.expand(batch.rewards.shape)  # type: ignore[no-any-return]

    def learns_from(self, batch: Batch) -> Tensor:
        """`[time, env, agent]`."""
        present: Tensor = batch.observations["present"][:-1]
        return present

    @torch.no_grad()
    def prepare(self, batch: Batch) -> dict[str, Tree]:
        config, policy, shape = self.config, self.policy, batch.rewards.shape
        before, after = flatten_time(take(batch.observations, slice(-1))), batch.next_observations()
        members = self.members(batch).flatten(0, 1)
        members = members.clamp(max=len(policy.critics) - 1)  # Frozen players have no critic.
        values, next_values = (
            self._values(joint, members).view(shape) for joint in (before, flatten_time(after))
        )
        # A row names its state, which `loss` looks up. A copy for each agent would be large.
        self._states = before["state"]
        steps = torch.arange(batch.size, device=self.device)
        rows = policy.roster.rows(before | {"state": steps}) | {"members": members.flatten()}
        is_over = batch.terminated[..., None] | after["terminated"]
        ended = batch.ended[..., None] | is_over | ~after["present"]
        advantages = generalized_advantages(
            batch.rewards, values, next_values * ~is_over, ended, config.gamma, config.lambda_
        )
        columns = {"values": values, "advantages": advantages, "targets": values + advantages}
        columns |= {
            "actions": batch.actions,
            "action_parameters": batch.extras["action_parameters"],
        }
        data = {key: each.flatten(0, 2) for key, each in columns.items()} | {"observations": rows}
        data = take(data, self.learns_from(batch).flatten())
        data["log_probs"] = policy.distribution.log_prob(data["action_parameters"], data["actions"])
        if config.normalize_values and len(data["targets"]):
            policy.value_head.rescale(data["targets"])
        return dict(data)

    def _values(self, joint: Tree, members: Tensor) -> Tensor:
        roster, values = self.policy.roster, []
        size = max(1, self.config.minibatch_size // roster.count)
        for steps in torch.arange(len(members), device=self.device).split(size):
            rows = roster.rows(take(joint, steps)) | {"members": members[steps].flatten()}
            values.append(self.policy.values(rows))
        return torch.cat(values)

    def loss(self, policy: Any, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        rows = data["observations"]
        rows = rows | {"state": self._states[rows["state"]]}
        return super().loss(policy, data | {"observations": rows})
