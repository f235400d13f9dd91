"""Generates docs/options.md: every key of an experiment file."""

import ast
import inspect
import itertools
from typing import get_args

from pydantic_core import to_json

from procgen_kit.experiment.keys import Experiment
from procgen_kit.experiment.model_section import ModelSection
from procgen_kit.experiment.scheduler import Asha, Population, Scheduler
from procgen_kit.experiment.search_space import Search
from procgen_kit.learning.config import (
    CuriosityOptions,
    LearningConfig,
    PlateauOptions,
    SamplingConfig,
)
from procgen_kit.options import Options, unavailable_keys
from procgen_kit.plugins import registry
from procgen_kit.plugins.registration import Kind
from procgen_kit.replay.config import HindsightOptions, OffPolicyConfig, ReplayOptions

_INTRODUCTION = """\
# Options

This page lists every key of an [experiment file](experiments.md). `python -m procgen_kit.manual`
generates it from the classes that validate the keys.
"""
_SECTIONS: dict[str, type[Options]] = {
    "model": ModelSection,
    "lr_on_plateau": PlateauOptions,
    "curiosity": CuriosityOptions,
    "replay_buffer_config": ReplayOptions,
    "hindsight": HindsightOptions,
}
_BASES: dict[type[Options], str] = {
    SamplingConfig: "any algorithm",
    LearningConfig: "one that learns",
    OffPolicyConfig: "one that replays",
}


def _docstring(options: type[Options], name: str) -> str:
    """Return the string below a field's declaration. pydantic would read them all at each start."""
    owner = next(each for each in options.__mro__ if name in inspect.get_annotations(each))
    (definition,) = ast.parse(inspect.getsource(owner)).body
    assert isinstance(definition, ast.ClassDef)
    for pair in itertools.pairwise(definition.body):
        match pair:
            case ast.AnnAssign(ast.Name(field)), ast.Expr(ast.Constant(str(text))) if field == name:
                return text
    return ""


def _table(
    title: str, options: type[Options], base: type[Options] = Options, base_name: str = ""
) -> list[str]:
    """The keys that `options` adds to `base`, or for which it has another default."""
    rows = []
    for name, field in options.model_fields.items():
        inherited = base.model_fields.get(name)
        if name in unavailable_keys(options).keys() - unavailable_keys(base).keys():
            rows.append(f"| `{name}` | | Not available: {unavailable_keys(options)[name]}. |")
        elif inherited is None or (inherited.default, inherited.annotation) != (
            field.default,
            field.annotation,
        ):
            default = "required" if field.is_required() else f"`{to_json(field.default).decode()}`"
            effect = " ".join(_docstring(options, name).split())
            if len(choices := get_args(field.annotation)) == 1 and choices[0] == field.default:
                effect = "Fixed."
            effect = "Not available." if field.annotation is type(None) else effect
            rows.append(f"| `{field.alias or name}` | {default} | {effect or 'As above.'} |")
    note = f"These keys are added to those of {base_name}:\n\n" if base_name else ""
    head = [f"{title}\n", f"{note}| Key | Default | Effect |", "|---|---|---|"]
    return [*head, *rows, ""] if rows else []


def _algorithms() -> list[str]:
    """Return a table for each algorithm, after the table of the one that it builds on."""
    lines: list[str] = []
    titles = dict(_BASES)
    classes = {
        name: each.factory.config_class for name, each in registry.load_all("algorithms").items()
    }
    for config in sorted(
        set(classes.values()), key=lambda each: (len(each.__mro__), each.__name__)
    ):
        if config not in titles:
            base = next(each for each in config.__mro__[1:] if each in titles)
            titles[config] = ", ".join(sorted(name for name in classes if classes[name] is config))
            lines += _table(f"### {titles[config]}", config, base, titles[base])
            for name, field in config.model_fields.items():
                nested = next(iter(get_args(field.annotation)), None)
                if (
                    name not in base.model_fields
                    and isinstance(nested, type)
                    and issubclass(nested, Options)
                ):
                    lines += _table(f"#### `{name}`", nested)
    return lines


def page() -> str:
    lines = [_INTRODUCTION, *_table("## Under the experiment's name", Experiment)]
    lines += _table("## `scheduler`", Scheduler)
    lines += _table("### asha", Asha, Scheduler)
    lines += _table("### pbt", Population, Scheduler)
    lines += _table("## `search`", Search)
    lines += _table("## `config` of any algorithm", SamplingConfig)
    lines += _table("## `config` of one that learns", LearningConfig, SamplingConfig)
    lines += _table("## `config` of one that replays", OffPolicyConfig, LearningConfig)
    for key, options in _SECTIONS.items():
        lines += _table(f"## `config.{key}`", options)
    lines += ["## Each algorithm's own `config`\n", *_algorithms()]
    titles: dict[Kind, str] = {
        "models": "Each model's `custom_model_config`",
        "envs": "Each env's `env_config`",
    }
    for kind, title in titles.items():
        lines.append(f"## {title}\n")
        for name, plugin in sorted(registry.load_all(kind).items()):
            lines += _table(f"### {name}", plugin.options)
    return "\n".join(lines).rstrip()
