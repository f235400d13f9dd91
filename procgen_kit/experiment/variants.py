"""From one experiment to its trials: overrides, `grid_search`, ranges and seeds."""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from procgen_kit.errors import InputError, located
from procgen_kit.experiment.ranges import Range
from procgen_kit.experiment.yaml_text import MAX_DEPTH, parse_yaml
from procgen_kit.options import unquoted

MAX_TRIALS = 1000
Path = tuple[str | int, ...]


def parse_override(text: str) -> tuple[Path, Any]:
    """`PATH=VALUE`, where the path is dotted and the value is YAML."""
    dotted, equals, value = text.partition("=")
    path = tuple(part.strip() for part in dotted.split("."))
    with located(f"--set {text:.80}"):
        if not equals or not all(path) or not value.strip() or len(path) > MAX_DEPTH:
            raise InputError("should be PATH=VALUE, as in config.lr=5e-4. Write null for no value.")
        return path, parse_yaml(value)


def with_value(tree: Any, path: Path, value: Any) -> Any:
    """A copy of `tree` with `value` at `path`. Sections that an alias shares stay as they are."""
    if not path:
        return value
    key, rest = path[0], path[1:]
    if isinstance(tree, list) and str(key).isdecimal() and int(key) < len(tree):
        return [with_value(v, rest, value) if i == int(key) else v for i, v in enumerate(tree)]
    if tree is not None and not isinstance(tree, dict):
        raise InputError(f"cannot set '{key}' inside {tree!r:.60}, which is not a section.")
    tree = tree or {}
    return tree | {key: with_value(tree.get(key), rest, value)}


def merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`base` with `changes` laid over it, section by section."""
    result = dict(base)
    for key, value in changes.items():
        both_are_sections = isinstance(value, dict) and isinstance(result.get(key), dict)
        result[key] = merged(result[key], value) if both_are_sections else value
    return result


def flattened(tree: Mapping[str, Any], separator: str, prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict):
            flat |= flattened(value, separator, f"{prefix}{key}{separator}")
        else:
            flat[f"{prefix}{key}"] = value
    return flat


def expand(experiment: dict[str, Any], seeds: Sequence[int]) -> list[tuple[str, dict[str, Any]]]:
    """Each combination of the grid and the seeds, with a label that tells it from the others."""
    grids = _combinations(with_seeds(experiment, seeds))
    drawn = (each for grid in grids for each in _draws(*grid))
    trials = list(itertools.islice(drawn, MAX_TRIALS + 1))
    check_trial_count(len(trials))
    return [(",".join(label), trial) for label, trial in trials]


def with_seeds(experiment: dict[str, Any], seeds: Sequence[int]) -> Any:
    """Return the experiment with a grid over `seeds`, if there are any."""
    if len(set(seeds)) < len(seeds):
        raise InputError("-s: a seed is given twice, which would train the same agent twice.")
    if not seeds:
        return experiment
    return with_value(experiment, ("config", "seed"), {"grid_search": list(seeds)})


def check_trial_count(count: int) -> None:
    if count > MAX_TRIALS:
        raise InputError(f"asks for more than {MAX_TRIALS:,} trials. Split the sweep.")


def _combinations(tree: Any) -> Iterator[tuple[list[str], Any]]:
    grids = list(_grids(tree, ()))
    if not grids:
        yield [], tree
        return
    check_trial_count(math.prod(len(values) for _, values in grids))
    for choice in itertools.product(*(values for _, values in grids)):
        trial, label = tree, []
        for (path, _), value in zip(grids, choice, strict=True):
            trial = with_value(trial, path, value)
            label.append(labelled(path, value))
        for inner_label, inner in _combinations(trial):  # A chosen value may hold a grid itself.
            yield label + inner_label, inner


def labelled(path: Path, value: Any) -> str:
    """Return `key=value`, with the last key of `path`."""
    name = next((key for key in reversed(path) if isinstance(key, str)), "variant")
    return f"{name}={value if isinstance(value, str) else json.dumps(value)}"


def _draws(label: list[str], trial: Any) -> Iterator[tuple[list[str], Any]]:
    """Each point of the grid and each seed gets the same draws, so that they can be compared."""
    if not isinstance(trial, dict):
        raise InputError(f"should hold indented 'key: value' lines, not {trial!r:.60}.")
    trial = _with_first_values(trial)
    count = unquoted(trial.get("num_samples", 1))
    if not any(ranges_in(trial.get("config"), ("config",))) or not _is_count(count):
        yield label, trial  # Validation explains what is wrong with the count.
        return
    for number in range(int(count)):
        drawn, parts = trial | {"num_samples": 1}, []
        while found := next(ranges_in(drawn["config"], ("config",)), None):
            path, values = found
            value = values.draw(random.Random(f"{trial.get('search_seed', 0)} {number} {path}"))
            drawn = with_value(drawn, path, value)
            parts.append(labelled(path, value))
        yield [*label, *parts, f"sample={number}"], drawn


def _is_count(value: Any) -> bool:
    return type(value) in (int, float) and 1 <= value < math.inf and value == int(value)


def _with_first_values(trial: dict[str, Any]) -> dict[str, Any]:
    """A population draws the first value of each mutable key that `config` does not give."""
    scheduler, config = trial.get("scheduler"), trial.get("config") or {}
    mutations = scheduler.get("hyperparam_mutations") if isinstance(scheduler, dict) else None
    if not isinstance(mutations, dict) or not isinstance(config, dict):
        return trial
    ranges = {k: {"choice": v} if isinstance(v, list) else v for k, v in mutations.items()}
    return trial | {"config": config | {k: v for k, v in ranges.items() if k not in config}}


def ranges_in(tree: Any, path: Path) -> Iterator[tuple[Path, Range]]:
    """Yield each range below `tree`, which is at `path`, with its own path."""
    with located(".".join(map(str, path))):
        is_section = path[-1] in ("config", "env_config", "custom_model_config")
        values = None if is_section else Range.of(tree)
    if values:
        yield path, values
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from ranges_in(value, (*path, key))


def _grids(tree: Any, path: Path) -> Iterator[tuple[Path, list[Any]]]:
    if isinstance(tree, dict) and "grid_search" in tree:
        values = tree["grid_search"]
        if len(tree) > 1 or not isinstance(values, list) or not values:
            place = ".".join(map(str, (*path, "grid_search")))
            raise InputError(f"{place}: should stand alone and list at least one value.")
        yield path, values
    elif isinstance(tree, dict | list):
        for key, value in tree.items() if isinstance(tree, dict) else enumerate(tree):
            yield from _grids(value, (*path, key))
