"""What a program outside the kit needs to know to run an exported policy."""

import json
from typing import Any

import numpy as np

from procgen_kit.credentials import redact
from procgen_kit.environments.faults import layers
from procgen_kit.environments.masks import MaskedSpace, action_sizes
from procgen_kit.environments.spaces import space_tree
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.export.network import ExportedPolicy, leaf_paths
from procgen_kit.trees import leaves, tree_map

METADATA_KEY, FORMAT_VERSION = "procgen_kit", 1


def describe_export(rollout: Rollout, network: ExportedPolicy) -> str:
    """Return the metadata as JSON. docs/export.md lists its keys."""
    trial, env, space = rollout.trial, rollout.env, network.space
    is_masked = isinstance(space, MaskedSpace)
    paths, arrays = leaf_paths(network.example), leaves(network.example)
    inputs = {
        name: {"path": path, **_describe_array(array.numpy()), "space": str(part)}
        for name, path, array, part in zip(
            network.observation_names, paths, arrays, leaves(space_tree(space)), strict=True
        )
    }
    memory = {
        name: _describe_array(array.detach().numpy())
        | {"initial": array[0].tolist() if array.any() else 0}
        for name, array in zip(network.memory_names, network.initial_memory, strict=True)
    }
    facts = {
        "format_version": FORMAT_VERSION,
        "algorithm": trial.experiment.run,
        "env": trial.experiment.env,
        "env_config": trial.config.env_config,
        "wrappers": [type(layer).__name__ for layer in layers(env)][-2::-1],
        "preprocessor": trial.config.preprocessor,
        "frame_stack": _frame_stack(space.original if is_masked else space),  # type: ignore[attr-defined]
        "inputs": inputs,
        "memory": memory,
        "is_masked": is_masked,
        "action_space": str(env.action_space),
        "action_sizes": action_sizes(env.action_space),
        "action_table": network.env_actions.table,
        "action_transform": _action_transform(network),
        "explore": trial.config.explore,
        "temperature": getattr(trial.config, "temperature", 1),
    }
    facts["env_config"] = tree_map(
        lambda value: redact(value) if isinstance(value, str) else value, facts["env_config"]
    )
    return json.dumps(facts)


def _describe_array(batch: Any) -> dict[str, Any]:
    return {"shape": batch.shape[1:], "dtype": batch.dtype.name}


def _frame_stack(space: Any) -> dict[str, Any] | None:
    channels = getattr(space, "frame_channels", None)
    frames = space.shape[-1] // channels if channels else getattr(space, "frames", 1)
    if frames == 1:
        return None
    return {
        "frames": frames,
        "axis": -1,
        "order": "oldest first",
        "on_reset": "repeat the first frame",
        "older_frames": "next // 2 - frame // 2 + 128" if channels else "unchanged",
    }


def _action_transform(network: ExportedPolicy) -> dict[str, Any] | None:
    actions = network.env_actions
    if actions.table:
        return None
    shape = actions.space.shape
    return {
        key: np.broadcast_to(getattr(actions, key), shape).tolist() for key in ("offset", "scale")
    }
