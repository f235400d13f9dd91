"""The `--device` of `rollout` and `collect`."""

import torch

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.errors import InputError, located
from procgen_kit.evaluation.agent import usable_device
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.rollout import best_device
from procgen_kit.learning.gpus import find_gpus
from procgen_kit.plugins.algorithm_lookup import find_algorithm


def chosen_device(name: str | None, checkpoint: Checkpoint) -> torch.device:
    """Return the device on which to play this checkpoint: the one named, or else the fastest."""
    if name is None:
        if (gpus := find_gpus()).problem:
            output.notice(f"{gpus.problem} Until then, the policy runs on the CPU.")
        elif gpus.names and not _is_stock(checkpoint):
            output.notice(f"Playing on the GPU ({gpus.names[0]}). For the CPU, add --device cpu.")
        return best_device()
    with located("--device"):
        device = usable_device(name)
    if device.type != "cpu" and _is_stock(checkpoint):
        run = checkpoint.description.experiment["run"]
        raise InputError(f"--device: {run} is RLlib's own algorithm, which plays on the CPU.")
    return device


def _is_stock(checkpoint: Checkpoint) -> bool:
    require_plugin_files(checkpoint)
    return find_algorithm(checkpoint.description.experiment["run"]).config_class.is_stock
