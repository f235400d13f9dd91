"""Turning a graded run into a pretrained agent."""

import json
import shutil
from pathlib import Path

import joblib
import pandas

from benchmarks.competition.protocol import RECIPE
from benchmarks.processes import processor
from procgen_kit.checkpoints.checkpoint import Checkpoint, describe
from procgen_kit.checkpoints.pretrained import CARD, Card
from procgen_kit.checkpoints.search import numbered
from procgen_kit.grading.scoring import stored_score
from procgen_kit.layout import POLICY, RECORD
from procgen_kit.runs.result_files import read_results

_POINTS = 80
_KEPT_RESULTS = ("timesteps_total", "training_iteration", "time_total_s", "episode_reward_mean")


def learning_curve(run: Path) -> dict[int, float]:
    """Return the mean return of the training episodes that ended in each equal part of a run."""
    results = pandas.DataFrame(read_results(run))
    steps, episodes = results["timesteps_total"], results["episodes_this_iter"]
    ends = -(-_POINTS * steps // steps.max()) * steps.max() // _POINTS
    sums = (results["episode_reward_mean_this_iter"].astype(float) * episodes).groupby(ends).sum()
    return dict((sums / episodes.groupby(ends).sum()).dropna().round(3).items())


def ship(grade_file: Path, game: str, folder: Path) -> None:
    """Write the weights that `grade --json` scored on a game into `folder`, with their card."""
    grade = json.loads(grade_file.read_bytes())
    scores = grade["games"][game]
    run = Path(scores["runs"][0]["folder"])
    record = json.loads((run / RECORD).read_bytes())
    launches = {(each["commit"], each["uncommitted_changes"]) for each in record["launches"]}
    (commit, is_changed), *others = launches
    if others or is_changed or not commit:
        raise SystemExit(f"{run} was not trained by one clean commit, so it is not shipped.")
    graded = next(each for each in map(Checkpoint.open, numbered(run)) if stored_score(run, each))
    result = {key: graded.description.result[key] for key in _KEPT_RESULTS}
    card = Card(
        game=game,
        recipe=RECIPE,
        commit=commit,
        seed=record["seed"],
        timesteps_total=scores["timesteps_total"],
        time_total_s=round(result["time_total_s"]),
        processor=processor(),
        cpus=joblib.cpu_count(),
        episodes=grade["episodes"],
        mean_return=scores["mean_return"],
        standard_error=scores["mean_return_standard_error"],
        normalized_return=scores["normalized_return"],
        learning_curve=learning_curve(run),
    )
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    shutil.copyfile(graded.folder / POLICY, folder / POLICY)
    experiment = graded.description.experiment | {"local_dir": None, "upload_dir": None}
    describe(folder, f"competition-{game}", experiment, result)
    (folder / CARD).write_text(card.model_dump_json(indent=2) + "\n")
