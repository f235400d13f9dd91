"""Multi-agent MuJoCo (Peng et al., 2021). It needs the `multi-agent-mujoco` extra."""

import os
import sys
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import NonNegativeInt, PositiveInt, model_validator

from envs.multi_agent.base import Adapter, Transition, vector_space
from envs.multi_agent.libraries import import_game
from procgen_kit.api import InputError, Options, register_env

_PARTITIONS = {
    "Ant": ("2x4", "2x4d", "4x2"),
    "HalfCheetah": ("2x3", "6x1"),
    "Hopper": ("3x1",),
    "Humanoid": ("9|8",),
    "HumanoidStandup": ("9|8",),
    "Swimmer": ("2x1",),
    "Walker2d": ("2x3",),
}


class MujocoOptions(Options):
    robot: Literal[
        "Ant", "HalfCheetah", "Hopper", "Humanoid", "HumanoidStandup", "Swimmer", "Walker2d"
    ] = "HalfCheetah"
    """Gymnasium's version 5 of it."""
    partition: str | None = None
    """Agents times joints, such as 2x3. By default the robot's one with the fewest agents."""
    sight: NonNegativeInt = 1
    """An agent sees the torso, its own joints, and those up to this many links away."""
    max_steps: PositiveInt = 1000
    """An episode is cut off after this many steps."""

    @model_validator(mode="after")
    def _partition_fits(self) -> Self:
        if self.partition not in (None, *_PARTITIONS[self.robot]):
            choices = " or ".join(_PARTITIONS[self.robot])
            raise ValueError(f"partition should be {choices} for {self.robot}")
        return self


@register_env("multi_agent_mujoco", MujocoOptions)
class MultiAgentMujoco(Adapter):
    """A MuJoCo robot whose joints are divided among agents, which all get its reward."""

    def __init__(self, options: MujocoOptions) -> None:
        library = import_game("gymnasium_robotics", "multi-agent-mujoco").mamujoco_v1
        self.partition = options.partition or _PARTITIONS[options.robot][0]
        mujoco = import_game("mujoco", "multi-agent-mujoco")
        handler = mujoco.get_mju_user_warning()
        # It would print that the robot's file is of an old style, and log it in the user's folder.
        mujoco.set_mju_user_warning(lambda message: None)
        try:
            env = library.parallel_env(
                options.robot, self.partition, options.sight, render_mode="rgb_array"
            )
        finally:
            mujoco.set_mju_user_warning(handler)
        # The library gathers each number in a Python loop at every step. Its indices do the same.
        self.robot, self.max_steps = env.single_agent_env.unwrapped, options.max_steps
        self.seen = env.observation_factorization
        self.order = np.argsort([j.act_ids for own in env.agent_action_partitions for j in own])
        self.metadata = self.metadata | {"render_fps": self.robot.metadata["render_fps"]}
        super().__init__(
            {agent: vector_space(len(seen)) for agent, seen in self.seen.items()}, env.action_spaces
        )
        self.state_space = vector_space(self.robot.observation_space.shape[0])

    def start(self) -> dict[str, Any]:
        return self._observe(self.robot.reset(seed=self.new_seed())[0])

    def step(self, actions: dict[str, Any]) -> Transition:
        torques = np.concatenate([actions[agent] for agent in self.agents])[self.order]
        whole, reward, fallen, _, _ = self.robot.step(torques)
        self.steps += 1
        rewards = dict.fromkeys(self.agents, float(reward))
        return self.transition(
            self._observe(whole), rewards, bool(fallen), self.steps >= self.max_steps
        )

    def _observe(self, whole: NDArray[np.float64]) -> dict[str, Any]:
        self.whole = whole.astype(np.float32)
        return {agent: self.whole[seen] for agent, seen in self.seen.items()}

    def state(self) -> NDArray[np.float32]:
        return self.whole

    def render(self) -> NDArray[np.uint8]:
        if sys.platform == "linux" and not os.environ.get("DISPLAY"):
            os.environ.setdefault("MUJOCO_GL", "egl")  # The default would open a hidden window.
        try:
            return np.ascontiguousarray(self.robot.render())
        except Exception as error:  # Each OpenGL backend has errors of its own.
            raise InputError(
                f"MuJoCo found no OpenGL to draw with ({error}).\n"
                "  Debian, Ubuntu: sudo apt-get install libegl1 libgl1-mesa-dri"
            ) from None

    def close(self) -> None:
        self.robot.close()
