"""A starter kit and trainer for reinforcement learning on Procgen.

The names here train and load agents, and compare their results. Plug-ins import `procgen_kit.api`.
The rest is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from procgen_kit.games.registration import register_with_gymnasium
from procgen_kit.plugins import importer

if TYPE_CHECKING:
    from procgen_kit.evaluation.agent import Agent, Inspection, load_agent
    from procgen_kit.evaluation.scores import Evaluation, evaluate
    from procgen_kit.plugins.registry import use_workspace
    from procgen_kit.reports.methods import label_methods
    from procgen_kit.reports.plots import (
        plot_aggregate_curves,
        plot_aggregate_scores,
        plot_learning_curves,
        plot_performance_profiles,
        plot_probability_of_improvement,
    )
    from procgen_kit.reports.results import load_results
    from procgen_kit.reports.scores import final_scores
    from procgen_kit.training.trainer import Trainer

__all__ = [
    "Agent",
    "Evaluation",
    "Inspection",
    "Trainer",
    "evaluate",
    "final_scores",
    "label_methods",
    "load_agent",
    "load_results",
    "plot_aggregate_curves",
    "plot_aggregate_scores",
    "plot_learning_curves",
    "plot_performance_profiles",
    "plot_probability_of_improvement",
    "use_workspace",
]
_MODULES = {
    "Agent": "evaluation.agent",
    "Inspection": "evaluation.agent",
    "load_agent": "evaluation.agent",
    "Evaluation": "evaluation.scores",
    "evaluate": "evaluation.scores",
    "use_workspace": "plugins.registry",
    "Trainer": "training.trainer",
    "load_results": "reports.results",
    "label_methods": "reports.methods",
    "final_scores": "reports.scores",
    "plot_aggregate_curves": "reports.plots",
    "plot_aggregate_scores": "reports.plots",
    "plot_learning_curves": "reports.plots",
    "plot_performance_profiles": "reports.plots",
    "plot_probability_of_improvement": "reports.plots",
}
register_with_gymnasium()

importer.install()  # From now on, `algorithms`, `models` and `envs` can be imported.


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that the command's --help does not wait for torch."""
    if name not in _MODULES:
        raise AttributeError(f"module 'procgen_kit' has no attribute '{name}'")
    return getattr(importlib.import_module(f"procgen_kit.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
