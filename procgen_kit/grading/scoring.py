"""One run's score: its checkpoint rolled out on all levels, and scored by `Referee`."""

import json
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import POLICY, Checkpoint
from procgen_kit.checkpoints.files import replace_text
from procgen_kit.environments import pools
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.errors import InputError, RunError, describe, report
from procgen_kit.evaluation.rollout import Rollout, best_device
from procgen_kit.experiment.stored import stored_trial
from procgen_kit.experiment.trial import Trial
from procgen_kit.grading.games import normalized
from procgen_kit.grading.referee import Referee, Refereed
from procgen_kit.plugins import workspace
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.seeding import derive_seed
from procgen_kit.subprocesses import end_with_parent, module_command

SCORE, FORMAT_VERSION = "score.json", 1


def check_game(trial: Trial, levels: int, budget: int) -> None:
    """Build a runner's envs, so that a broken rule shows in seconds instead of after training."""
    referee = Referee(trial.config.env_config["env_name"], levels)
    rows, before = np.arange(trial.config.num_envs_per_env_runner), pools.all_steps.total
    try:
        with referee.watching(), closing(trial.make_env(rows.tolist())) as env:
            steps = pools.all_steps.total - before
            if not referee.has_seen_the_game:
                env.reset(rows)
    except (InputError, RunError):
        raise
    except Exception as error:
        raise InputError(f"the env cannot be made: {describe(error)}") from None
    if not referee.has_seen_the_game:
        raise InputError(f"env: '{trial.experiment.env}' does not play the kit's Procgen.")
    if steps and steps + trial.stop["timesteps_total"] > budget:
        raise InputError(
            f"the env takes {steps:,} game steps while it is built, which with training would pass"
            f" the budget of {budget:,}. Take them in `reset`, where training counts them."
        )


def score(checkpoint: Checkpoint, episodes: int) -> dict[str, Any]:
    trained = stored_trial(checkpoint.description.name, checkpoint.description.experiment)
    game, config = trained.config.env_config["env_name"], trained.config
    levels = {"num_levels": 0} if "num_levels" in config.env_config else {}
    seed = derive_seed(config.seed or 0, "grade")
    referee = Referee(game, 0, episodes, seed)
    with referee.watching():
        rollout = Rollout(
            trained.for_rollout({"env_config": levels, "horizon": None}),
            checkpoint.weights(),
            episodes,
            seed,
            best_device(),
            guard=_Strict(config.env_timeout_s),
            wrap=lambda env: Refereed(env, referee),
        )
        for _ in rollout.play(endless=True):
            pass
    returns = referee.returns
    return {
        "format_version": FORMAT_VERSION,
        "policy_sha256": checkpoint.description.sha256[POLICY],
        "timesteps_total": checkpoint.description.result["timesteps_total"],
        "mean_return": statistics.fmean(returns),
        "normalized_return": normalized(statistics.fmean(returns), game),
        "returns": returns,
    }


class _Strict(FaultGuard):
    def tolerate(self, error: Exception) -> None:
        """Playing a failed episode again would let an env choose which ones count."""
        raise error


def stored_score(folder: Path, *checkpoints: Checkpoint) -> dict[str, Any] | None:
    """Return the score in a run's folder, if it is that of one of these checkpoints."""
    try:
        stored: dict[str, Any] = json.loads((folder / SCORE).read_bytes())
    except (OSError, ValueError):
        return None
    digests = [checkpoint.description.sha256[POLICY] for checkpoint in checkpoints]
    return stored if stored.get("policy_sha256") in digests else None


def start_scoring(checkpoint: Checkpoint, episodes: int, threads: int, log: Any) -> Any:
    """Start a process that writes the run's `SCORE`, so that a crash fails only one game."""
    arguments = map(str, (workspace.root(), checkpoint.folder, episodes, threads))
    return subprocess.Popen(
        [*module_command("procgen_kit.grading.scoring"), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def _main(root: str, folder: str, episodes: str, threads: str) -> None:
    end_with_parent()
    cpu.configure(int(threads))
    use_workspace(Path(root))
    try:
        values = score(Checkpoint.open(Path(folder)), int(episodes))
    except Exception as error:
        sys.exit(report(error))
    replace_text(Path(folder).parent / SCORE, json.dumps(values) + "\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
