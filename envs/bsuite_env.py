"""The Behaviour Suite (Osband et al., 2020). It needs the `bsuite` extra."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces
from pydantic import field_validator

from procgen_kit.api import InputError, Options, import_extra, register_env


class BsuiteOptions(Options):
    task: str = "catch/0"
    """A bsuite id: an experiment's name, and the number of one of its settings."""

    @field_validator("task")
    @classmethod
    def _needs_no_download(cls, task: str) -> str:
        if task.startswith("mnist"):
            raise ValueError("should not be an MNIST task, since bsuite would download its data")
        return task


@register_env("bsuite", BsuiteOptions)
class Bsuite(gymnasium.Env[Any, Any]):
    """bsuite's small diagnostic tasks, such as catch/0 and deep_sea/0."""

    def __init__(self, options: BsuiteOptions) -> None:
        bsuite = import_extra("bsuite", "bsuite")
        settings = import_extra("bsuite.sweep", "bsuite").SETTINGS
        if options.task not in settings:
            last = {task.partition("/")[0]: task for task in settings if "mnist" not in task}
            raise InputError(
                f"env_config.task: bsuite has no '{options.task}'. Numbers run from 0 up to:"
                f" {', '.join(last.values())}."
            )
        self.task = bsuite.load(options.task.partition("/")[0], settings[options.task])
        self.observation_space = spaces.Box(-np.inf, np.inf, self.task.observation_spec().shape)
        self.action_space = spaces.Discrete(self.task.action_spec().num_values)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        # Not every task's loader takes a seed, and some fix it, so that all envs would play alike.
        layer = self.task if seed is not None else None
        while layer is not None:
            if "_rng" in vars(layer):
                layer._rng.seed(self.np_random.integers(2**32))
            layer = vars(layer).get("_env")
        return np.array(self.task.reset().observation, np.float32), {}

    def step(self, action: Any) -> Any:
        step = self.task.step(int(action))
        terminated = bool(step.last() and step.discount == 0)
        truncated = step.last() and not terminated
        return np.array(step.observation, np.float32), float(step.reward), terminated, truncated, {}
