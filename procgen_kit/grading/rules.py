"""The competition's rules, as changes to an experiment."""

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError, located, notify, suggest
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.experiment.trial import Trial
from procgen_kit.games.facts import GAMES
from procgen_kit.loading.stored import as_first_released
from procgen_kit.loading.trials import load_trials
from procgen_kit.options import is_open, option_names
from procgen_kit.plugins import workspace
from procgen_kit.plugins.env_lookup import find_env
from procgen_kit.submission.checks import SECONDS, STEPS, check_starts_from_nothing

TRAINING_LEVELS = {"sample-efficiency": 0, "generalization": 200}
_NOT_CODE = ("procgen_kit", "tests", "benchmarks", "site-packages")
STANDARD_GAME: dict[str, Any] = {
    "distribution_mode": "easy",
    "start_level": 0,
    "center_agent": True,
    "use_backgrounds": True,
    "paint_vel_info": False,
    "restrict_themes": False,
    "use_generated_assets": False,
    "use_monochrome_assets": False,
    "use_sequential_levels": False,
}


def check_pool(task: str, settings: Mapping[str, Any], game: str, num_levels: int) -> None:
    """Refuse a pool that is not the standard `game`, on some of its first `num_levels` levels."""
    if task != (wanted_task := f"{game.capitalize()}Easy-v0"):
        raise InputError(f"the env plays {task}, but the rules ask for {wanted_task}.")
    for key, wanted in (STANDARD_GAME | {"env_name": game, "use_easy_jump": False}).items():
        if key != "start_level" and settings.get(key, wanted) != wanted:
            raise InputError(
                f"the env sets {key} to {settings[key]}, but the rules ask for {wanted}."
            )
    first, count = settings.get("start_level", 0), settings.get("num_levels", 0)
    if num_levels and not 0 <= first < first + count <= num_levels:
        levels = f"levels {first:,} to {first + count - 1:,}" if count > 0 else "all levels"
        raise InputError(
            f"the env plays {levels}, but the rules allow training on 0 to {num_levels - 1:,} only."
        )


def check_levels(task: str, settings: Mapping[str, Any], game: str, num_levels: int) -> None:
    """Refuse a pool that is not the standard `game`, on exactly its first `num_levels` levels."""
    check_pool(task, settings, game, num_levels)
    for key, wanted in (("num_levels", num_levels), ("start_level", 0)):
        if settings.get(key, 0) != wanted:
            raise InputError(
                f"the env sets {key} to {settings[key]}, but the rules ask for {wanted}."
                " It should pass its env_config on to the game."
            )


@dataclass(frozen=True)
class Rules:
    games: tuple[str, ...]
    track: str
    steps: int
    time_limit: float
    episodes: int
    seeds: tuple[int, ...]

    @classmethod
    def from_flags(
        cls,
        games: Sequence[str] = (),
        track: str = "sample-efficiency",
        steps: float | None = None,
        time_limit: float | None = None,
        episodes: int = 1000,
        seeds: Sequence[int] = (),
    ) -> "Rules":
        known, names = list(GAMES), " ".join(games).replace(",", " ").split()
        for name in names or games:
            if name not in known:
                raise InputError(f"--games: there is no game '{name}'.{suggest(name, known)}")
        steps = STEPS if steps is None else steps
        time_limit = SECONDS if time_limit is None else time_limit
        if not 1 <= steps < 1e18 or steps != int(steps):
            raise InputError(f"--steps: should be a whole number above 0, but is {steps:g}.")
        if not 0 < time_limit < 1e18:
            raise InputError(f"--time-limit: should be seconds above 0, but is {time_limit:g}.")
        if len(set(seeds)) < len(seeds):
            raise InputError("-s: a seed is given twice, which would train the same agent twice.")
        chosen = tuple(game for game in known if game in names or not names)
        return cls(chosen, track, int(steps), float(time_limit), episodes, tuple(sorted(seeds)))


@dataclass(frozen=True)
class Entry:
    """An experiment file, entered under some rules."""

    file: Path
    rules: Rules
    name: str
    """The grade's folder. It ends in a digest of everything that decides the training."""
    overrides: tuple[str, ...]

    @classmethod
    def of(cls, file: Path, rules: Rules, commit: str | None) -> "Entry":
        trial, *others = load_trials(file, seeds=rules.seeds[:1])
        with located(file):
            if others:
                raise InputError(f"holds {len(others) + 1} trials. A grade takes one experiment.")
            check_starts_from_nothing(trial.to_dict())
            overrides = [f"{k}={json.dumps(v)}" for k, v in _changes(trial, rules).items()]
        training = replace(rules, episodes=0)
        facts = json.dumps([as_first_released(trial), vars(training), commit or _code_digest()])
        digest = hashlib.sha256(facts.encode()).hexdigest()[:8]
        return cls(file, rules, f"{trial.name[:40]}-{rules.track}-{digest}", tuple(overrides))

    def settings(self, games: Sequence[str]) -> list[str]:
        """Return the overrides that train these games by the rules, as `--set` takes them."""
        grid = json.dumps({"grid_search": list(games)})
        return [*self.overrides, f"config.env_config.env_name={grid}"]

    def trials(self, games: Sequence[str]) -> list[Trial]:
        trials = load_trials(self.file, self.settings(games), self.rules.seeds)
        return [replace(trial, name=self.name) for trial in trials]


def _changes(trial: Trial, rules: Rules) -> dict[str, Any]:
    if trial.experiment.search:
        raise InputError("search: a grade takes fixed settings, such as a search's best.yaml.")
    config, options = trial.config, find_env(trial.experiment.env).options
    game = STANDARD_GAME | {"num_levels": TRAINING_LEVELS[rules.track]}
    if not is_open(options):
        if "env_name" not in option_names(options):
            raise InputError(f"env: '{trial.experiment.env}' takes no env_name, so is not Procgen.")
        game = {key: value for key, value in game.items() if key in option_names(options)}
    in_rollout = config.evaluation_config.get("env_config") or {}
    replaced = [key for key, value in game.items() if config.env_config.get(key, value) != value]
    replaced += [f"evaluation_config's {k}" for k in in_rollout if k in (*game, "env_name")]
    if replaced:
        notify(f"The rules replace the file's {', '.join(replaced)}.")

    changes: dict[str, Any] = {f"config.env_config.{key}": value for key, value in game.items()}
    if in_rollout:
        kept = {k: v for k, v in in_rollout.items() if k not in (*game, "env_name")}
        changes["config.evaluation_config.env_config"] = kept
    for key, budget in (("timesteps_total", rules.steps), ("time_total_s", rules.time_limit)):
        own = trial.stop.get(key, math.inf)
        changes[f"stop.{key}"] = min(own, budget)
        if own < budget:
            notify(
                f"The file's stop.{key} of {own:,} ends training before the budget of {budget:,}."
            )
    changes |= {"checkpoint_at_end": True, "upload_dir": None}
    if config.evaluation_interval:
        notify("Evaluation during training is turned off: its steps and levels break the rules.")
        changes["config.evaluation_interval"] = None
        changes |= {f"stop.{key}": None for key in trial.stop if key.startswith("evaluation/")}
    if trial.experiment.scheduler:  # It would set the games against each other.
        changes["scheduler"] = None
    if config.env_subprocesses:
        notify("env_subprocesses is turned off, since scoring watches the games of one process.")
        changes["config.env_subprocesses"] = False
    if backend_of(trial.algorithm).overshoots_budget:  # Then the iteration before counts.
        changes |= {"checkpoint_freq": 1, "keep_checkpoints_num": 2}
    return changes


def _code_digest() -> str:
    """Hash the workspace's Python files, without the engine, tests and virtual environments."""
    digest, root, visited = hashlib.sha256(), workspace.root(), set()
    for folder, subfolders, files in os.walk(root, followlinks=True):
        real = os.path.realpath(folder)
        if real in visited or "pyvenv.cfg" in files or "conda-meta" in subfolders:
            subfolders.clear()
            continue
        visited.add(real)
        holds_plugins = any(Path(folder).is_relative_to(root / p) for p in workspace.PACKAGES)
        subfolders[:] = sorted(
            name
            for name in subfolders
            if name[0] != "." and (holds_plugins or name not in _NOT_CODE)
        )
        for name in sorted(name for name in files if name.endswith(".py")):
            with contextlib.suppress(OSError):
                digest.update(Path(folder, name).read_bytes() + b"\0")
    return digest.hexdigest()
