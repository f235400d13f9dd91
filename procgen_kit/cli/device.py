"""The `--device` of `rollout` and `collect`."""

import torch

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.errors import InputError, located
from procgen_kit.evaluation.agent import usable_device
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.rollout import best_device
from procgen_kit.plugins.algorithm_lookup import find_algorithm


def chosen_device(name: str | None, checkpoint: Checkpoint) -> torch.device:
    """Return the device on which to play this checkpoint: the one named, or else the fastest."""
    if name is None:
        return best_device()
    with located("--device"):
        device = usable_device(name)
    if device.type != "cpu":
        require_plugin_files(checkpoint)
        if find_algorithm(run := checkpoint.description.experiment["run"]).config_class.is_stock:
            raise InputError(f"--device: {run} is RLlib's own algorithm, which plays on the CPU.")
    return device
