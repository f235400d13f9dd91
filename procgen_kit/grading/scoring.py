"""One run's score: its checkpoint rolled out on all levels, and scored by `Referee`."""

import json
import statistics
import subprocess
import sys
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.files import replace_text
from procgen_kit.environments import pools
from procgen_kit.environments.faults import FaultGuard
from procgen_kit.environments.vector_env import Rows, Step, VectorWrapper
from procgen_kit.errors import InputError, report
from procgen_kit.evaluation.rollout import Rollout, best_device
from procgen_kit.games.facts import normalized
from procgen_kit.grading.referee import PUBLIC_SEED, Referee
from procgen_kit.grading.refereed_pools import refereed
from procgen_kit.layout import POLICY, SCORE
from procgen_kit.loading.stored import stored_trial
from procgen_kit.plugins import workspace
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.seeding import derive_seed
from procgen_kit.subprocesses import end_with_parent, module_command
from procgen_kit.trees import Tree

FORMAT_VERSION = 1
_MOST_IDLE_MOVES = 1000


def score(checkpoint: Checkpoint, episodes: int, device: str | None = None) -> dict[str, Any]:
    """Play the public levels in this process, and return the contents of `SCORE`."""
    description = checkpoint.description
    game = description.experiment["config"]["env_config"]["env_name"]
    with closing(Referee(game, episodes, PUBLIC_SEED)) as referee:
        play(checkpoint, episodes, referee, device)
    return score_of(referee, description.sha256[POLICY], description.result["timesteps_total"])


def play(checkpoint: Checkpoint, episodes: int, referee: Any, device: str | None = None) -> None:
    """Play the referee's games with a checkpoint's policy and env, until the referee ends it."""
    trained = stored_trial(checkpoint.description.name, checkpoint.description.experiment)
    config = trained.config
    levels = {"num_levels": 0} if "num_levels" in config.env_config else {}
    with refereed(referee):
        rollout = Rollout(
            trained.for_rollout({"env_config": levels, "horizon": None}),
            checkpoint.weights(),
            episodes,
            derive_seed(config.seed or 0, "grade"),
            torch.device(device) if device else best_device(),
            guard=_Strict(config.env_timeout_s),
            wrap=_MustPlay,
        )
        for _ in rollout.play(endless=True):
            pass


def score_of(referee: Referee, policy_sha256: str, steps: int) -> dict[str, Any]:
    mean = statistics.fmean(referee.returns)
    return {
        "format_version": FORMAT_VERSION,
        "policy_sha256": policy_sha256,
        "timesteps_total": steps,
        "mean_return": mean,
        "normalized_return": normalized(mean, referee.game),
        "returns": referee.returns,
    }


class _MustPlay(VectorWrapper):
    """Ends a rollout whose env has stopped stepping the game, and so would never be scored."""

    _idle_moves = 0

    def step(self, actions: Tree, rows: Rows) -> Step:
        before, step = pools.all_steps.total, self.env.step(actions, rows)
        self._idle_moves = 0 if pools.all_steps.total > before else self._idle_moves + 1
        if self._idle_moves > _MOST_IDLE_MOVES:
            raise InputError("the env takes no steps in the kit's Procgen, so cannot be scored.")
        return step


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


def start_scoring(
    checkpoint: Checkpoint, episodes: int, threads: int, log: Any, device: str | None = None
) -> Any:
    """Start a process that writes the run's `SCORE`, so that a crash fails only one game."""
    arguments = map(str, (workspace.root(), checkpoint.folder, episodes, threads, device or ""))
    return subprocess.Popen(
        [*module_command("procgen_kit.grading.scoring"), *arguments],
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )


def _main(root: str, folder: str, episodes: str, threads: str, device: str) -> None:
    end_with_parent()
    cpu.configure(int(threads))
    use_workspace(Path(root))
    try:
        values = score(Checkpoint.open(Path(folder)), int(episodes), device)
    except Exception as error:
        sys.exit(report(error))
    replace_text(Path(folder).parent / SCORE, json.dumps(values) + "\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
