"""An env, a model or an algorithm that is given as a Python object where a name would stand."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from procgen_kit.environments.python_envs import PythonEnvs
from procgen_kit.errors import InputError
from procgen_kit.learning.encoders import image_model
from procgen_kit.options import AnyOptions, Options
from procgen_kit.plugins import registry
from procgen_kit.plugins.registration import Kind, Plugin

Objects = dict[tuple[Kind, str], Plugin]
_KINDS: dict[str, Kind] = {"env": "envs", "run": "algorithms", "custom_model": "models"}
_trained_with: dict[Path, Objects] = {}
"""By the checkpoints and run directories that this process has written."""


def with_names(values: Mapping[str, Any], objects: Objects) -> dict[str, Any]:
    """Return `values` with a name in the place of each object, which is added to `objects`.

    The keys of `values` may be dotted paths.
    """
    named = dict(values)
    for key, value in values.items():
        kind = _KINDS.get(str(key).rpartition(".")[2])
        if isinstance(value, Mapping):
            if not str(key).endswith(("env_config", "custom_model_config")):
                named[key] = with_names(value, objects)
        elif kind and not isinstance(value, str | None):
            plugin = registry.registered(kind, value) or _as_plugin(kind, key, value)
            named[key], objects[kind, plugin.name] = plugin.name, plugin
    return named


def object_names(experiment: Mapping[str, Any]) -> list[tuple[Kind, str]]:
    """Return the kind and the name of each plug-in that this experiment was given as an object."""
    model = (experiment.get("config") or {}).get("model") or {}
    values = {**experiment, "custom_model": model.get("custom_model")}
    names = ((kind, str(values.get(key))) for key, kind in _KINDS.items())
    return [(kind, name) for kind, name in names if name.startswith(registry.OBJECT_PREFIX)]


def remember(folder: Path, objects: Objects) -> None:
    """Note the objects that a checkpoint or a run directory was trained with."""
    _trained_with[folder.resolve()] = objects


def objects_of(checkpoint: Path, experiment: Mapping[str, Any], given: Objects) -> Objects:
    """Return the objects that a checkpoint needs: those `given`, or else those that trained it.

    A name alone does not identify an object, since every lambda has the same one.
    """
    folder = checkpoint.resolve()
    objects = _trained_with.get(folder, _trained_with.get(folder.parent, {})) | given
    for key in object_names(experiment):
        if key not in objects:
            raise registry.missing_object(*key)
    return objects


def _as_plugin(kind: Kind, key: str, source: Any) -> Plugin:
    if not callable(source) or (hasattr(source, "state_dict") and not isinstance(source, type)):
        raise InputError(
            f"{key}: should be a name, a class or a function that makes one, since the kit builds"
            f" several. It is an instance of {type(source).__name__}."
        )
    name = registry.OBJECT_PREFIX + getattr(source, "__name__", type(source).__name__)
    if kind == "algorithms":
        return Plugin(name, source, Options)
    parameters = inspect.signature(source).parameters.values()
    required = [
        each.name
        for each in parameters
        if each.default is each.empty and each.kind is each.POSITIONAL_OR_KEYWORD
    ]
    at = 1 if kind == "models" else 0  # A model's first argument is the observation space.
    by_keywords = _with_keywords(kind, source)
    if len(required) <= at:
        return Plugin(name, by_keywords, AnyOptions)
    hint = inspect.signature(source, eval_str=True).parameters[required[at]].annotation
    by_options = vectorized(source) if kind == "envs" and len(required) == 1 else source
    if isinstance(hint, type) and issubclass(hint, Options):
        return Plugin(name, by_options, hint)

    def make(*arguments: Any) -> Any:
        """Tell a required keyword, as in `Corridor(length)`, from an argument for all options."""
        is_keyword = hint in (int, float, str, bool) or required[at] in arguments[at].model_dump()
        return (by_keywords if is_keyword else by_options)(*arguments)

    return Plugin(name, make, AnyOptions)


def vectorized(factory: Callable[[Any], Any]) -> Callable[[Any, Sequence[int]], PythonEnvs]:
    """Turn `factory(options)`, which makes one env, into a factory of vector envs."""
    return lambda options, seeds: PythonEnvs(lambda: factory(options), seeds)


def _with_keywords(kind: Kind, source: Any) -> Callable[..., Any]:
    """Pass the keys of `env_config` or `custom_model_config` as keyword arguments."""
    if kind == "envs":
        return vectorized(lambda options: source(**options.model_dump()))

    def make(space: Any, options: Any) -> Any:
        return source(space, **options.model_dump())

    return image_model(make) if "is_image_model" in getattr(source, "__dict__", ()) else make
