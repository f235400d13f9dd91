"""Prints docs/options.md: `python -m procgen_kit.experiment.page > docs/options.md`."""

import json
from collections.abc import Collection

from procgen_kit.experiment.model_section import ModelSection
from procgen_kit.experiment.scheduler import Asha, Population, Scheduler
from procgen_kit.experiment.trial import Experiment
from procgen_kit.learning.config import LearningConfig, SamplingConfig
from procgen_kit.options import Options
from procgen_kit.plugins import registry, workspace

_INTRODUCTION = """\
# Options

Every key of an [experiment file](experiments.md). This page is made from the classes that validate
them, by `python -m procgen_kit.experiment.page`.
"""


def _table(title: str, options: type[Options], without: Collection[str] = ()) -> list[str]:
    rows = []
    for name, field in options.model_fields.items():
        if name not in without:
            default = "required" if field.is_required() else f"`{json.dumps(field.default)}`"
            effect = " ".join((field.description or "").split())
            rows.append(f"| `{field.alias or name}` | {default} | {effect} |")
    return [f"{title}\n", "| Key | Default | Effect |", "|---|---|---|", *rows, ""] if rows else []


def page() -> str:
    lines = [_INTRODUCTION, *_table("## Under the experiment's name", Experiment)]
    lines += _table("## `scheduler`", Scheduler)
    lines += _table("### asha", Asha, Scheduler.model_fields)
    lines += _table("### pbt", Population, Scheduler.model_fields)
    lines += _table("## `config` of any algorithm", SamplingConfig)
    lines += _table("## `config` of one that learns", LearningConfig, SamplingConfig.model_fields)
    lines += _table("## `config.model`", ModelSection)
    titles: dict[registry.Kind, str] = {
        "algorithms": "Each algorithm's own `config`",
        "models": "Each model's `custom_model_config`",
        "envs": "Each env's `env_config`",
    }
    for kind, title in titles.items():
        lines.append(f"## {title}\n")
        for name, plugin in sorted(registry.load_all(kind).items()):
            if kind == "algorithms":
                lines += _table(
                    f"### {name}", plugin.factory.config_class, LearningConfig.model_fields
                )
            else:
                lines += _table(f"### {name}", plugin.options)
    return "\n".join(lines).rstrip()


if __name__ == "__main__":
    registry.use_workspace(workspace.DEFAULT)
    print(page())
