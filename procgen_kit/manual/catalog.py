"""Generates docs/catalog.md: every registered algorithm, env and model."""

import contextlib
from collections import defaultdict
from typing import Any

import numpy as np
from gymnasium import Space, spaces

from procgen_kit.environments.spaces import AgentSpace
from procgen_kit.errors import InputError
from procgen_kit.experiment.keys import Experiment
from procgen_kit.experiment.model_section import resolve_model
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.learning.config import LearningConfig
from procgen_kit.plugins import registry, workspace
from procgen_kit.plugins.registration import Kind, Plugin

_INTRODUCTION = """\
# Catalogue

Every name that an experiment file can use, beside [EnvPool's and Gymnasium's ids](envs.md) and
[RLlib's own algorithms](rllib.md). [Options](options.md) has their keys. This page is made from the
registry by `python -m procgen_kit.manual`, which finds an algorithm's actions by trying them.
"""
_VECTOR, _IMAGE = spaces.Box(-1, 1, (2,)), spaces.Box(0, 255, (2, 2, 3), np.uint8)
_ACTIONS: dict[str, Space[Any]] = {
    "discrete": spaces.Discrete(2),
    "multi-discrete": spaces.MultiDiscrete([2, 2]),
    "box": _VECTOR,
    "hybrid": spaces.Tuple([spaces.Discrete(1), spaces.Tuple([_VECTOR])]),
}
_JOINT_ACTIONS = {"discrete": _ACTIONS["multi-discrete"], "box": spaces.Box(-1, 1, (2, 2))}


def _actions(plugin: Plugin) -> str:
    config, taken = plugin.factory.config_class.model_construct(), {}
    if isinstance(config, LearningConfig):
        config.model = {"fcnet_hiddens": [1]}
        config.model = resolve_model(config)
    trial = Trial("", Experiment(env="", run=plugin.name), config)
    for kind, actions in (_JOINT_ACTIONS if config.is_multi_agent else _ACTIONS).items():
        agents = AgentSpace(["a", "b"], _VECTOR, _VECTOR, 2, kind == "discrete")
        for observed in [agents] if config.is_multi_agent else [_VECTOR, _IMAGE]:
            with contextlib.suppress(InputError):
                taken[kind] = trial.make_policy(observed, actions)
    return ", ".join(taken) or "those of its own env"


def _examples() -> dict[str, list[str]]:
    """Links to the shipped experiments, by their `run` and by their `env`."""
    links = defaultdict(list)
    for file in sorted(workspace.DEFAULT.glob("experiments/*/*.yaml")):
        for experiment in read_yaml(file, []).values():
            for key in ("run", "env"):
                path = file.relative_to(workspace.DEFAULT)
                links[experiment[key]].append(f"[{file.stem}](../{path})")
    return links


def _table(*columns: str, rows: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(row)} |" for row in (columns, *rows)]
    return [lines[0], "|---" * len(columns) + "|", *lines[1:], ""]


def page() -> str:
    def plugins(kind: Kind) -> list[Plugin]:
        return sorted(registry.load_all(kind).values(), key=lambda each: each.name.lower())

    links, families = _examples(), defaultdict(list)
    for each in plugins("algorithms"):
        family = each.factory.__module__.split(".")[1].replace("_", " ").capitalize()
        example = "".join(links[each.name][:1])
        families[family].append([f"`{each.name}`", _actions(each), each.summary, example])
    lines = [_INTRODUCTION, "## Algorithms\n"]
    for family, rows in sorted(families.items()):
        lines += [f"### {family}\n", *_table("`run`", "Actions", "Is", "Example", rows=rows)]
    rows = [[f"`{e.name}`", e.summary, "".join(links[e.name][:1])] for e in plugins("envs")]
    lines += ["## Envs\n", *_table("`env`", "Is", "Example", rows=rows)]
    rows = [[f"`{each.name}`", each.summary] for each in plugins("models")]
    return "\n".join([*lines, "## Models\n", *_table("`custom_model`", "Is", rows=rows)]).rstrip()
