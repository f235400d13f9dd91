"""One episode, kept step by step so that it can be shown again and continued from any step."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.environments.spaces import is_image, space_tree
from procgen_kit.errors import InputError, describe
from procgen_kit.evaluation.agent import Agent
from procgen_kit.seeding import derive_seed, seed_process
from procgen_kit.trees import Tree, tree_map
from procgen_kit.viewer.pictures import to_png
from procgen_kit.viewer.players import AgentPlayer, Player
from procgen_kit.viewer.saliency import outputs

_ROW = np.arange(1)


@dataclass
class Moment:
    """A state of an episode. Its trees are batches of one."""

    observation: Tree
    agent: Agent | None
    """With the memory that it had before it saw `observation`."""
    reward: float = 0
    """Of the step that led here, as the env's wrappers give it."""
    total: float = 0
    """The game's return so far."""
    frame: bytes = b""
    value: float | None = None
    probabilities: list[float] | None = None
    action_values: list[float] | None = None
    action: Tree = None
    """The action taken from here. The latest moment has none."""
    is_human: bool = False
    """Whether the keyboard chose `action`."""


class Episode:
    """The same `seed`, level and keys always give the same episode.

    Without `details` it only keeps the score, and neither renders nor inspects.
    """

    def __init__(
        self, player: Player, game: str, level: int, seed: int, details: bool = True
    ) -> None:
        self.player, self.game, self.level = player, game, level
        self._seed, self._details = seed, details
        self.ending: str | None = None
        """`terminated`, `truncated` or `failed`, once it is over."""
        self.is_saved = False
        self.saliency_kinds: list[str] = []
        self.moments: list[Moment] = []
        self._script: list[Tree] = []
        agent: Agent | None = None
        if isinstance(player, AgentPlayer) and not player.agent.acts_step_by_step:
            self._script = player.whole_episode(game, level, derive_seed(seed, "agent", level))
        elif player.agent:
            agent = player.agent.fork()
        self._add(Moment(self._start(), agent))

    def __len__(self) -> int:
        """Return the number of steps so far."""
        return len(self.moments) - 1

    def step(self, human_action: int | None = None) -> None:
        """Take the agent's action or the human's. The agent's memory moves on in either case."""
        try:
            self.ending, self.is_saved = self._step(human_action), False
        except Exception:
            self.ending = "failed"
            raise

    def _step(self, human_action: int | None) -> str | None:
        now, ending = self.moments[-1], None
        self._seed_step("agent", len(self))
        agent = now.agent and now.agent.fork()
        action = agent.act(now.observation) if agent else None
        if self._script:
            action = self._script[len(self)]
        if human_action is not None:
            action = np.array([human_action])
        self._seed_step("env", len(self))
        step = self._env.step(action, _ROW)
        if step.terminated[0]:
            ending = "terminated"
        elif step.truncated[0] or len(self) + 1 >= len(self._script or range(self.player.horizon)):
            ending = "truncated"
        reward, total = float(np.mean(step.rewards)), float(self._env._meter.returns[0])
        self._add(Moment(tree_map(np.array, step.observations), agent, reward, total))
        now.action, now.is_human = action, human_action is not None
        return ending

    def rewind(self, step: int) -> None:
        """Drop all that follows `step`, and bring a fresh env there by replaying the actions."""
        self.close()
        del self.moments[step + 1 :]
        self.moments[-1].action, self.moments[-1].is_human = None, False
        self.ending, self.is_saved = None, False
        self._start()
        for at, moment in enumerate(self.moments[:-1]):
            self._seed_step("env", at)
            self._env.step(moment.action, _ROW)

    def render(self) -> bytes:
        """Return the env's present frame as a PNG."""
        try:
            return to_png(self._env.render(0))
        except Exception as error:
            raise InputError(f"'{self.player.env}' cannot render: {describe(error)}") from None

    def trajectory(self) -> Trajectory:
        """Return the steps so far. If the episode is not over, they end in a truncation."""

        def joined(space: Any, *rows: Any) -> Any:
            return np.array(rows, space.dtype).reshape(len(rows), *space.shape)

        seen = (each.observation for each in self.moments)
        taken = (each.action for each in self.moments[:-1])
        return Trajectory(
            tree_map(joined, space_tree(self.player.observation_space), *seen),
            tree_map(joined, space_tree(self.player.action_space), *taken),
            np.array([each.reward for each in self.moments[1:]]),
            self.ending == "terminated",
        )

    def close(self) -> None:
        self._env.close()

    def _start(self) -> Tree:
        self._seed_step("reset", 0)
        self._env = self.player.make_env(self.game, self.level)
        return tree_map(np.array, self._env.reset(_ROW))

    def _seed_step(self, stream: str, step: int) -> None:
        """Seed the global generators, which the steps of other episodes use in between."""
        seed_process(derive_seed(self._seed, stream, self.level, step))

    def _add(self, moment: Moment) -> None:
        if self._details:
            moment.frame = self.render()
        if self._details and moment.agent:
            seen, count = moment.agent.inspect(moment.observation), len(self.player.action_names)
            moment.probabilities = _row(seen.probabilities, count)
            moment.action_values = _row(seen.action_values, count)
            moment.value = values[0] if (values := _row(seen.values, 1)) else None
            if is_image(self.player.observation_space):
                self.saliency_kinds = list(outputs(seen))
        self.moments.append(moment)


def _row(batch: Any, width: int) -> list[float] | None:
    """Return the numbers of a batch of one, unless there are not `width` of them."""
    return None if batch is None or batch.size != width else list(batch.ravel().tolist())
