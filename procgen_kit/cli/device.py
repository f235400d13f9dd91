"""The `--device` of `rollout` and `collect`."""

import torch

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.errors import located
from procgen_kit.evaluation.agent import usable_device
from procgen_kit.evaluation.backend import Backend, backend_of
from procgen_kit.evaluation.needed_files import require_plugin_files
from procgen_kit.evaluation.rollout import best_device
from procgen_kit.learning.gpus import find_gpus
from procgen_kit.plugins.algorithm_lookup import find_algorithm


def chosen_device(name: str | None, checkpoint: Checkpoint) -> torch.device:
    """Return the device on which to play this checkpoint: the one named, or else the fastest."""
    if name is None:
        if (gpus := find_gpus()).problem:
            output.notice(f"{gpus.problem} Until then, the policy runs on the CPU.")
        elif gpus.names and _backend(checkpoint).plays_on_gpu:
            output.notice(f"Playing on the GPU ({gpus.names[0]}). For the CPU, add --device cpu.")
        return best_device()
    with located("--device"):
        device = usable_device(name)
    if device.type != "cpu":
        backend = _backend(checkpoint)
        with located("--device"):
            backend.check_device(checkpoint.description.experiment["run"], device)
    return device


def _backend(checkpoint: Checkpoint) -> Backend:
    require_plugin_files(checkpoint)
    return backend_of(find_algorithm(checkpoint.description.experiment["run"]))
