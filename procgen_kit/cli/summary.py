"""What `procgen-kit train` prints before and after its trials."""

import os
import shlex
import shutil
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from procgen_kit.checkpoints.search import best_checkpoint, numbered
from procgen_kit.cli import output
from procgen_kit.cli.ranking import print_ranking
from procgen_kit.experiment.machine import local_device
from procgen_kit.layout import RECORD
from procgen_kit.plugins import workspace
from procgen_kit.runs.folder import RunFolder
from procgen_kit.runs.planning import Run
from procgen_kit.runs.ranking import rank
from procgen_kit.runs.result_files import read_results


def announce(run: Run) -> None:
    """Say what a trial is about to do."""
    experiment = run.trial.experiment
    if run.is_finished:
        output.console.print(f"{run.title} has already finished. Raise its `stop` to train more.")
        return
    config = run.trial.config
    device = "cuda" if config.num_gpus_per_learner else local_device(config)
    what = f"{experiment.run} on {experiment.env}, seed {config.seed}"
    output.console.print(f"{run.title}: {what}\nDevice: {device}\nResults: {run.folder}")
    if run.resumes:
        steps = run.resumes.description.result["timesteps_total"]
        output.console.print(f"Resuming from {run.resumes.folder.name}, at {steps:,} steps.")


def conclude(runs: Sequence[Run], errors: Mapping[Path, str], was_interrupted: bool) -> None:
    """Say how each trial ended, rank them, and tell run.sh which checkpoint to roll out."""
    stored = [run for run in runs if (run.folder / RECORD).exists()]
    for run in runs:
        if run.folder in errors:
            output.error(f"{run.title} failed: {errors[run.folder]}")
        elif len(runs) > 1:
            output.console.print(run.title)
        if run in stored:
            _describe_stored_work(run.folder, run.trial.stop)
    in_order = [run.folder for run in stored]
    if len(stored) > 1:
        rankings = rank([RunFolder.open(run.folder) for run in stored], errors)
        for ranking in rankings:
            print_ranking(ranking, {run.folder: run.title for run in stored})
        in_order = [each.folder for ranking in rankings for each in ranking.standings]
    first = next((checkpoint for folder in in_order for checkpoint in numbered(folder)), None)
    if first and (note := os.environ.get("PROCGEN_KIT_CHECKPOINT_NOTE")):
        Path(note).write_bytes(bytes(first))
    if was_interrupted:
        output.console.print("Interrupted. To continue, run the same command with --resume.")
    elif errors and len(runs) > 1:
        output.error(f"{len(errors)} of {len(runs)} trials failed.")


def _describe_stored_work(folder: Path, stop: Mapping[str, float]) -> None:
    last = (read_results(folder) or [{}])[-1]
    if (key := last.get("stop_reason")) in stop:
        output.console.print(f"Stopped by stop.{key}, after {last['timesteps_total']:,} steps.")
    if faults := last.get("fault_tolerance", {}).get("num_env_faults"):
        output.console.print(
            f"Env faults: {faults:,}, beside {last['episodes_total']:,} finished training episodes."
            " No return counts an episode that crashed."
        )
    if best := best_checkpoint(folder):
        score = best.description.result["best"]
        output.console.print(
            f"Best: {best.folder} ({score['metric']} {score['value']:.2f}, over"
            f" {score['episodes']:,} episodes)"
        )
    if checkpoints := numbered(folder):
        command = shlex.join([*_rollout_command(), str(checkpoints[0]), "--episodes", "100"])
        output.console.print(f"Checkpoint: {checkpoints[0]}\nNext: {command}")


def _rollout_command() -> list[str]:
    """Return a command that works as typed in the shell that this was started from."""
    script = workspace.root() / "run.sh"
    if Path(sys.prefix) == workspace.root() / ".venv" and script.exists():
        return ["./run.sh" if script.parent == Path.cwd() else str(script), "--rollout"]
    if workspace.root() != workspace.around(Path.cwd()):
        return [sys.executable, str(workspace.root() / "rollout.py")]
    installed = Path(sys.executable).with_name("procgen-kit")
    if shutil.which("procgen-kit") == str(installed):
        return ["procgen-kit", "rollout"]
    return [sys.executable, "-m", "procgen_kit", "rollout"]
