"""Ray 0.8's models and callbacks, on today's interfaces."""

import dis
from typing import Any

import torch
from gymnasium import Space
from torch import Tensor, nn

from procgen_kit.environments.spaces import examples
from procgen_kit.errors import InputError
from procgen_kit.learning.distributions import distribution_for
from procgen_kit.options import Options
from procgen_kit.plugins.tensorflow_graph import TracedModel
from procgen_kit.plugins.tensorflow_models import TensorFlowModel
from procgen_kit.sampling.callbacks import HOOKS, Callbacks, Episode
from procgen_kit.trees import Tree, to_tensors


class OldModelFactory:
    """Builds a `TorchModelV2` or a `TFModelV2`, which has its own action and value heads."""

    def __init__(self, model_class: Any) -> None:
        self._model_class = model_class
        self.is_tensorflow = not issubclass(model_class, nn.Module)

    def with_heads(
        self, observations: Space[Any], actions: Space[Any], options: Options
    ) -> nn.Module:
        from ray.rllib.models import MODEL_DEFAULTS

        values = options.model_dump()
        config = MODEL_DEFAULTS | values | {"custom_options": values, "custom_model_config": values}
        outputs = distribution_for(actions).width

        def make_model(space: Space[Any]) -> Any:
            return self._model_class(space, actions, outputs, config, "default_model")

        if self.is_tensorflow:
            config["vf_share_layers"] = values.get("vf_share_layers", False)  # PPO's default.
            return TensorFlowModel(TracedModel(make_model, observations))
        model = make_model(observations)
        if model.get_initial_state():
            raise InputError("a recurrent TorchModelV2 cannot run here. Use stacked_procgen_env.")
        return _OldModel(model, to_tensors(examples(observations, 2)))


class _OldModel(nn.Module):
    """Gives a `TorchModelV2`'s action parameters and then its value, as one tensor."""

    has_heads = True

    def __init__(self, model: nn.Module, example: Tree) -> None:
        super().__init__()
        self.model: Any = model
        self._is_planar = False
        try:
            with torch.no_grad():
                self.eval().forward(example)
        except RuntimeError:  # In 2020 a convolution's output was always fit for `view`.
            self._is_planar = torch.is_tensor(example) and example.ndim == 4

    def forward(self, observations: Tree) -> Tensor:
        if self._is_planar:
            planes = observations.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
            observations = planes.permute(0, 2, 3, 1)
        inputs = {"obs": observations, "obs_flat": observations, "is_training": self.training}
        parameters, _ = self.model.forward(inputs, [], None)
        return torch.cat([parameters, self.model.value_function().reshape(-1, 1)], 1)


class OldEpisode:
    """`Episode`, with MultiAgentEpisode's accessors."""

    def __init__(self, episode: Episode) -> None:
        self._episode = episode
        self.episode_id = id(episode)
        self.hist_data = episode.user_data.setdefault("hist_data", {})

    def __getattr__(self, name: str) -> Any:
        if name in ("last_observation_for", "last_raw_obs_for", "last_action_for", "last_info_for"):
            field = name.removesuffix("_for").replace("raw_obs", "observation")
            return lambda agent_id=None: getattr(self._episode, field)
        return getattr(self._episode, name)


class DefaultCallbacks:
    """The base class of an old callbacks.py."""

    def _adapted(self) -> Callbacks:
        """Today's callbacks, overriding only the hooks that do something."""

        def passing_on(hook: Any) -> Any:
            def call(_: Callbacks, **given: Any) -> None:
                if "episode" in given:
                    given.update(episode=OldEpisode(given["episode"]), base_env=None)
                    given.update({} if hook.__name__ == "on_episode_step" else {"policies": {}})
                hook(**given, **{"trainer" if "result" in given else "worker": None})

            return call

        hooks = {
            name: getattr(self, name)
            for name in (*HOOKS, "on_postprocess_trajectory")
            if hasattr(self, name)
        }
        hooks = {name: hook for name, hook in hooks.items() if not _is_empty(hook)}
        if "on_postprocess_trajectory" in hooks:
            raise InputError("on_postprocess_trajectory is gone. on_sample_end can edit the batch.")
        callbacks: Callbacks = type(
            "Adapted", (Callbacks,), {n: passing_on(h) for n, h in hooks.items()}
        )()
        return callbacks


def _is_empty(hook: Any) -> bool:
    """The 2020 kit's callbacks.py defines every hook, as a docstring and `pass`."""
    steps = {step.opname for step in dis.get_instructions(hook)}
    return steps <= {"RESUME", "NOP", "LOAD_CONST", "RETURN_VALUE", "RETURN_CONST"}
