"""`CUSTOM_PREPROCESSORS`: a function of one observation, applied before the model sees it."""

from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import examples
from procgen_kit.environments.vector_env import Rows, Step, VectorEnv, VectorWrapper
from procgen_kit.errors import InputError, describe, suggest
from procgen_kit.plugins import importer, workspace
from procgen_kit.plugins.old_plugins import advice_for, prepare_for
from procgen_kit.trees import Tree, leaves, take


class Preprocessor:
    """Override `transform`, and `_init_shape` if that changes the shape."""

    def __init__(self, obs_space: Space[Any], options: dict[str, Any] | None = None) -> None:
        self.shape = self._init_shape(obs_space, options or {})

    def _init_shape(self, obs_space: Space[Any], options: dict[str, Any]) -> Any:
        return obs_space.shape

    def transform(self, observation: Any) -> Any:
        return observation


def find_preprocessor(name: str) -> Any:
    """Look in the workspace's preprocessors/__init__.py, and then in the shipped one."""
    tables = (layer / "preprocessors/__init__.py" for layer in workspace.layers())
    files, known = [file for file in tables if file.is_file()], dict[str, Any]()
    for file in files:
        try:
            for module in workspace.modules("preprocessors").values():
                prepare_for(module)
            known |= getattr(importer.import_file(file), "CUSTOM_PREPROCESSORS", {})
        except Exception as error:
            raise InputError(f"{file} fails to load: {describe(error)}{advice_for(file)}") from None
        if name in known:
            return known[name]
    raise InputError(f"CUSTOM_PREPROCESSORS in {files[0]} has no '{name}'.{suggest(name, known)}")


class Preprocessed(VectorWrapper):
    def __init__(self, env: VectorEnv, name: str, options: dict[str, Any]) -> None:
        super().__init__(env)
        self._preprocessor = find_preprocessor(name)(env.observation_space, options)
        (example,) = self._transform(examples(env.observation_space, 1))
        low, high = (0, 255) if example.dtype == np.uint8 else (-np.inf, np.inf)
        dtype: Any = np.uint8 if example.dtype == np.uint8 else np.float32
        self.observation_space = spaces.Box(low, high, example.shape, dtype)

    def reset(self, rows: Rows) -> Tree:
        return self._transform(self.env.reset(rows))

    def step(self, actions: Tree, rows: Rows) -> Step:
        step = self.env.step(actions, rows)
        return step._replace(observations=self._transform(step.observations))

    def _transform(self, observations: Tree) -> Any:
        count = len(leaves(observations)[0])
        return np.stack([self._preprocessor.transform(take(observations, i)) for i in range(count)])
