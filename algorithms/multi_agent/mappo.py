"""Multi-agent PPO (Yu et al., 2022): an agent acts on its own view, and is judged on the state."""

from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from torch import Tensor, nn

from algorithms.multi_agent.chunks import cut_into_chunks, unroll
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
    Added,
    Batch,
    Categorical,
    Fixed,
    Gaussian,
    LstmMemory,
    Policy,
    Schedule,
    Task,
    Tree,
    ValueHead,
    flatten_time,
    generalized_advantages,
    independent_samples,
    over_time,
    register_algorithm,
    take,
    tree_map,
)


class MAPPOConfig(TeamOptions, PPOConfig):
    """The options that MAPPO shares with self-play."""

    unavailable: ClassVar[dict[str, str]] = {
        "hl_gauss": "the critics learn by regression",
        "gvf": "it is for a single agent",
    }

    @model_validator(mode="after")
    def _minibatch_fits(self) -> Any:
        """Replaces PPO's check, since a minibatch counts the steps of every agent."""
        return self


class RecurrentMAPPOConfig(MAPPOConfig):
    """MAPPO's own options, with the defaults of its authors' code."""

    takes_lstm: ClassVar[bool] = True

    use_recurrent_policy: Annotated[bool, Added(before=False), Fixed()] = True
    """Follows `model.use_lstm` where that is given, and is otherwise its default."""
    lr: Schedule = 5e-4
    lambda_: float = Field(0.95, ge=0, le=1, alias="lambda")
    num_epochs: PositiveInt = 15
    clip_param: PositiveFloat = 0.2
    vf_clip_param: PositiveFloat | None = 0.2
    entropy_coeff: Schedule = 0.01
    kl_coeff: NonNegativeFloat = 0
    grad_clip: PositiveFloat | None = 10
    normalize_advantages: bool | Literal["batch"] = "batch"
    normalize_values: bool = True

    @model_validator(mode="after")
    def _default_to_an_lstm(self) -> Self:
        # A resolved `model` omits `use_lstm: false`, so the choice is kept in a key of its own.
        uses_lstm = self.model.get("use_lstm", self.use_recurrent_policy)
        if not isinstance(uses_lstm, bool):
            raise ValueError("model.use_lstm should be true or false")
        is_given = "use_recurrent_policy" in self.model_fields_set
        if is_given and uses_lstm != self.use_recurrent_policy:
            raise ValueError("use_recurrent_policy and model.use_lstm disagree. Remove the first")
        self.use_recurrent_policy = uses_lstm
        if uses_lstm:
            self.model = {"use_lstm": True, "lstm_cell_size": 64, "max_seq_len": 10} | self.model
        return self


class Actor(nn.Module):
    """Gives the parameters of an agent's action distribution, which excludes masked actions."""

    def __init__(
        self, options: TeamOptions, task: Task, agents: list[int], width: int | None = None
    ) -> None:
        """`width` is that of the head's input, if it is not the model's."""
        super().__init__()
        space = agents_of(task)
        self.sight = Sight(options, task, agents)
        self.head = nn.Linear(width or self.sight.width, space.action_size)
        nn.init.orthogonal_(self.head.weight, gain=0.01)
        nn.init.zeros_(self.head.bias)
        self.log_std = None if space.is_discrete else nn.Parameter(torch.zeros(space.action_size))

    def action_parameters(self, features: Tensor, masks: Tensor) -> Tensor:
        outputs: Tensor = self.head(features)
        if self.log_std is None:
            return outputs.masked_fill(~masks, MASKED)
        return torch.cat([outputs * masks, self.log_std * masks], -1)

    def forward(self, rows: Tree) -> Any:
        return self.action_parameters(self.sight(rows), rows["action_masks"])


class RecurrentActor(Actor):
    """An actor with an LSTM. It takes chunks, and also returns the LSTM's last state."""

    def __init__(self, options: TeamOptions, task: Task, agents: list[int], size: int) -> None:
        super().__init__(options, task, agents, size)
        self.memory = LstmMemory(self.sight.width, size)

    def forward(self, rows: Tree) -> Any:
        features = over_time(self.sight, rows)
        features, state = unroll(self.memory, features, rows["memory"]["actor"], rows["begins"])
        return self.action_parameters(features, rows["action_masks"]), state


class RecurrentCritic(CentralCritic):
    """A centralised critic with an LSTM. It takes chunks, and also returns the last state."""

    def __init__(self, task: Task, size: int) -> None:
        super().__init__(task, 1)
        self.memory, self.head = LstmMemory(self.width, size), nn.Linear(size, 1)

    def forward(self, rows: Tree, *more: Tensor) -> Any:
        features = over_time(self.features, rows)
        features, state = unroll(self.memory, features, rows["memory"]["critic"], rows["begins"])
        return self.head(features), state


class TeamActorCritic(Policy):
    """The agents' actors and critics. It takes a `Roster`'s rows, one for each agent's step."""

    def __init__(self, config: MAPPOConfig, task: Task) -> None:
        super().__init__()
        self.roster, self.temperature = Roster(config, task), config.temperature
        space = self.roster.space
        self.distribution = (Categorical if space.is_discrete else Gaussian)(space.action_size)
        self.actors = self.roster.team(lambda agents: self.make_actor(config, task, agents))
        self.critics = self.roster.team(lambda _: self.make_critic(config, task))
        self.value_head = ValueHead(1)

    def make_actor(self, config: MAPPOConfig, task: Task, agents: list[int]) -> nn.Module:
        return Actor(config, task, agents)

    def make_critic(self, config: MAPPOConfig, task: Task) -> nn.Module:
        return CentralCritic(task, 1)

    def values(self, rows: Tree) -> Any:
        return self.value_head(self.critics(rows["members"], rows))

    def forward(self, rows: Tree) -> tuple[Tensor, Tensor]:
        return self.actors(rows["members"], rows), self.values(rows)

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        return self.choose(self.roster.own_rows(observations), explore)

    def choose(self, rows: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        return self.sample(self.actors(rows["members"], rows), explore)

    def sample(self, parameters: Tensor, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        distribution = self.distribution
        if self.temperature != 1:
            parameters = distribution.tempered(parameters, self.temperature)
        actions = (distribution.sample if explore else distribution.mode)(parameters)
        by_agent = self.roster.by_agent
        return by_agent(actions), {"action_parameters": by_agent(parameters)}


class RecurrentTeamActorCritic(TeamActorCritic):
    """Gives each agent an LSTM state for its actor and one for its critic, and takes chunks.

    The states are recorded as `state` and `next_state`. An absent agent's are cleared.
    """

    def __init__(self, config: MAPPOConfig, task: Task) -> None:
        self._size: int = config.model["lstm_cell_size"]
        super().__init__(config, task)

    def make_actor(self, config: MAPPOConfig, task: Task, agents: list[int]) -> nn.Module:
        return RecurrentActor(config, task, agents, self._size)

    def make_critic(self, config: MAPPOConfig, task: Task) -> nn.Module:
        return RecurrentCritic(task, self._size)

    def initial_state(self, env_indices: Tensor) -> Tree:
        shape = len(env_indices), self.roster.count, 2, self._size
        return {network: self.roster.ids.new_zeros(shape) for network in ("actor", "critic")}

    def values(self, rows: Tree) -> Any:
        """Value single steps, each from the `memory` in its row."""
        return self.value_head(self.critics(rows["members"], _as_chunks(rows))[0][:, 0])

    def forward(self, rows: Tree) -> tuple[Tensor, Tensor]:
        members = rows["members"][:, 0]
        return self.actors(members, rows)[0], self.value_head(self.critics(members, rows)[0])

    def act(self, observations: Tree, explore: bool) -> tuple[Tree, dict[str, Tree]]:
        raise NotImplementedError("this policy has a state, so acts by act_with_state")

    def act_with_state(self, observations: Tree, state: Tree, explore: bool) -> tuple[Any, ...]:
        rows = self.roster.rows(observations) | {"memory": flatten_time(state)}
        members, chunks = rows["members"], _as_chunks(rows)
        parameters, actor = self.actors(members, chunks)
        after = {"actor": actor, "critic": self.critics(members, chunks)[1]}
        present = observations["present"][..., None, None]
        after = tree_map(lambda each: self.roster.by_agent(each) * present, after)
        actions, extras = self.sample(parameters[:, 0], explore)
        return actions, extras | {"state": state, "next_state": after}, after


def _as_chunks(rows: Tree) -> Tree:
    """Make each row a chunk of one step."""
    begins = torch.ones_like(rows["members"], dtype=torch.bool)
    return tree_map(lambda part: part[:, None], rows | {"begins": begins})


@register_algorithm("MAPPO")
class MAPPO(PPO):
    """PPO for several agents, with critics that see the state."""

    config_class: ClassVar[Any] = RecurrentMAPPOConfig
    policy: Any

    @classmethod
    def make_policy(cls, config: Any, task: Task) -> Any:
        is_recurrent = config.model.get("use_lstm")
        return (RecurrentTeamActorCritic if is_recurrent else TeamActorCritic)(config, task)

    def members(self, batch: Batch) -> Tensor:
        """Return the network that took each step, `[time, env, agent]`."""
        return self.policy.roster.members.expand(batch.rewards.shape)  # type: ignore[no-any-return]

    def learns_from(self, batch: Batch) -> Tensor:
        """Return which steps are learnt from, `[time, env, agent]`."""
        present: Tensor = batch.observations["present"][:-1]
        return present

    @torch.no_grad()
    def prepare(self, batch: Batch) -> dict[str, Tree]:
        config, policy, shape = self.config, self.policy, batch.rewards.shape
        before, after = flatten_time(take(batch.observations, slice(-1))), batch.next_observations()
        members = self.members(batch).flatten(0, 1)
        members = members.clamp(max=len(policy.critics) - 1)  # Frozen players have no critic.
        memory, next_memory = (
            flatten_time(batch.extras.get(key, {})) for key in ("state", "next_state")
        )
        values = self._values(before, members, memory).view(shape)
        next_values = self._values(flatten_time(after), members, next_memory).view(shape)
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
        is_used = self.learns_from(batch)
        if isinstance(policy, RecurrentTeamActorCritic):
            length = config.model["max_seq_len"]
            chunks, begins = cut_into_chunks(is_used, members.view(shape), ended, length)
            data = take(data | {"observations": rows | {"memory": flatten_time(memory)}}, chunks)
            data["observations"]["begins"] = begins
        else:
            data = take(data, is_used.flatten())
        data["log_probs"] = policy.distribution.log_prob(data["action_parameters"], data["actions"])
        if config.normalize_values and is_used.any():
            policy.value_head.rescale(columns["targets"][is_used])
        return dict(data)

    def _values(self, joint: Tree, members: Tensor, memory: Tree) -> Tensor:
        roster, values = self.policy.roster, []
        size = max(1, self.config.minibatch_size // roster.count)
        for steps in torch.arange(len(members), device=self.device).split(size):
            rows = roster.rows(take(joint, steps)) | {"members": members[steps].flatten()}
            values.append(self.policy.values(rows | {"memory": flatten_time(take(memory, steps))}))
        return torch.cat(values)

    @independent_samples
    def loss(self, policy: Any, data: dict[str, Tree]) -> tuple[Tensor, dict[str, Tensor]]:
        rows = data["observations"]
        rows = rows | {"state": self._states[rows["state"]]}
        return super().loss(policy, data | {"observations": rows})
