"""What the multi-agent algorithms share: their keys, and which network plays which agent."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal

import torch
from pydantic import field_validator
from torch import Tensor, nn

from procgen_kit.api import AgentSpace, Fixed, InputError, Options, Task, Tree, take, tree_map

MASKED = -1e9
"""The logit or value of an illegal action. Infinity would make NaN of its entropy."""


class TeamOptions(Options):
    is_multi_agent: ClassVar[bool] = True
    takes_lstm: ClassVar[bool] = False
    unavailable: ClassVar[dict[str, str]] = {
        "normalize_actions": "agents and opponents must share one scale",
        **dict.fromkeys(
            (
                *("curiosity", "hindsight", "level_replay", "augmentations"),
                *("consistency_coeff", "augmentation_choice", "ucb_coeff"),
            ),
            "it is for one agent",
        ),
    }

    policies: Annotated[Literal["shared", "separate"] | dict[str, list[str]], Fixed()] = "shared"
    """One network for all agents, one for each, or `{name: [agent or pattern, ...], ...}`."""
    agent_ids: Annotated[bool, Fixed()] = True
    """Tell a network which agent it is playing."""
    opponent: str | None = None
    """In the rollout of a two-player env, the other player: a checkpoint's path, or `random`."""

    @field_validator("model", check_fields=False)
    @classmethod
    def _critics_stand_apart(cls, model: dict[str, Any]) -> dict[str, Any]:
        if model.get("vf_share_layers"):
            raise ValueError("should not have vf_share_layers, since only critics see the state")
        return model


def agents_of(task: Task) -> AgentSpace:
    space = task.observation_space
    assert isinstance(space, AgentSpace)
    return space


def assign(policies: str | dict[str, list[str]], names: list[str]) -> list[int]:
    """Return the index of each agent's network."""
    if isinstance(policies, str):
        return [0] * len(names) if policies == "shared" else list(range(len(names)))
    known = f"The agents are {', '.join(names)}."
    owners: dict[str, set[int]] = {name: set() for name in names}
    for number, (policy, patterns) in enumerate(policies.items()):
        for pattern in patterns or [""]:
            found = [pattern] if pattern in names else [n for n in names if fnmatchcase(n, pattern)]
            if not found:
                raise InputError(f"config.policies.{policy}: '{pattern}' names no agent. {known}")
            for name in found:
                owners[name].add(number)
    for name, own in owners.items():
        if len(own) != 1:
            raise InputError(f"config.policies: {name} should be in one policy, not {len(own)}.")
    # By their first agent, so that the order of a file's keys does not matter to a checkpoint.
    numbers = [min(own) for own in owners.values()]
    return [list(dict.fromkeys(numbers)).index(number) for number in numbers]


class Team(nn.ModuleList):
    """Networks of one shape. Each row goes through the one that `members` names."""

    def forward(self, members: Tensor, *inputs: Tree) -> Any:
        if len(self) == 1:
            return self[0](*inputs)
        order = members.argsort(stable=True)
        used, counts = members[order].unique_consecutive(return_counts=True)
        parts = zip(used.tolist(), order.split(counts.tolist()), strict=True)
        outputs, back = [self[at](*take(inputs, rows)) for at, rows in parts], order.argsort()
        return tree_map(lambda *each: torch.cat(each)[back], *outputs)


class Roster(nn.Module):
    """Turns joint observations `[batch, agent, ...]` into rows `[batch * agent, ...]`."""

    members: Tensor
    ids: Tensor

    def __init__(self, options: TeamOptions, task: Task) -> None:
        super().__init__()
        self.space = agents_of(task)
        self.count, members = len(self.space.names), assign(options.policies, self.space.names)
        self._groups = [
            [agent for agent, own in enumerate(members) if own == network]
            for network in range(max(members) + 1)
        ]
        self.register_buffer("members", torch.tensor(members), persistent=False)
        self.register_buffer("ids", torch.eye(self.count), persistent=False)

    def team(self, make: Callable[[list[int]], nn.Module]) -> Team:
        """Build one network for each group of agents, by calling `make` with their indices."""
        return Team(map(make, self._groups))

    def own_rows(self, joint: Tree) -> dict[str, Tensor]:
        """Return one row for each agent, with only what its actor may see."""
        batch = len(joint["present"])
        return {
            "observations": joint["observations"].flatten(0, 1),
            "action_masks": joint["action_masks"].flatten(0, 1),
            "ids": self.ids.repeat(batch, 1),
            "members": self.members.repeat(batch),
        }

    def rows(self, joint: Tree) -> dict[str, Tensor]:
        """Return `own_rows` with the state and who is present, which only critics may see."""
        shared = {key: joint[key].repeat_interleave(self.count, 0) for key in ("state", "present")}
        rows = self.own_rows(joint) | shared
        # An agent that has timed out is valued as if it could go on.
        return rows | {"present": rows["present"] | rows["ids"].bool()}

    def by_agent(self, rows: Tensor) -> Any:
        return rows.unflatten(0, (-1, self.count))


class Sight(nn.Module):
    """Encodes one agent's own observation, and its id, with the experiment's model."""

    def __init__(self, options: TeamOptions, task: Task, agents: list[int]) -> None:
        super().__init__()
        self._ids = len(agents_of(task).names) * options.agent_ids
        self.encoder, self.width = task.for_agents(agents).make_encoder(self._ids)

    def forward(self, rows: Tree) -> Any:
        seen = rows["observations"]
        return self.encoder((seen, rows["ids"]) if self._ids else seen)


class CentralCritic(nn.Module):
    """Sees the state, who is present, its agent's id and vector, and `more` other numbers."""

    def __init__(self, task: Task, outputs: int, more: int = 0) -> None:
        super().__init__()
        space = agents_of(task)
        own = space.sight.shape[0] if len(space.sight.shape) == 1 else 0
        self._keys = ["ids", "present", *["observations"] * bool(own)]
        extra_inputs = 2 * len(space.names) + own + more
        self.encoder, self.width = task.for_state().make_encoder(extra_inputs)
        self.head = nn.Linear(self.width, outputs)

    def features(self, rows: Tree, *more: Tensor) -> Any:
        parts: Iterable[Tensor] = (rows[key].float() for key in self._keys)
        return self.encoder((rows["state"], torch.cat([*parts, *more], -1)))

    def forward(self, rows: Tree, *more: Tensor) -> Any:
        return self.head(self.features(rows, *more))
