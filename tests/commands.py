"""Training commands without the learning: real planning, run folders and uploads."""

import itertools
from contextlib import ExitStack

import torch
from helpers import make_trial

from procgen_kit.checkpoints.checkpoint import Snapshot
from procgen_kit.checkpoints.search import numbered
from procgen_kit.experiment.stop import reached
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.planning import plan_runs
from procgen_kit.training.writer import RunWriter

_serials = itertools.count()


class Command(ExitStack):
    """One `train`. An iteration is 100 steps, and no two results are equal."""

    def __init__(self, local, upload=None, resume=True, steps=300, top=None, trial=None, **config):
        super().__init__()
        top = {"checkpoint_freq": 1} | (top or {})
        trial = trial or make_trial(stop={"timesteps_total": steps}, top=top, **config)
        self.warnings, self._writer = [], None
        destination = Destination(local and str(local), upload, resume)
        try:
            (self.run,) = plan_runs([trial], [trial], destination, self.warnings.append, self)
        except BaseException:
            self.close()
            raise
        self.folder = self.run.folder
        self.last = self.run.resumes.description.result if self.run.resumes else {}

    def train(self, iterations=10**9):
        """Train until `stop`, or for so many iterations."""
        if self.run.is_finished:
            return self
        if not self._writer:
            self._writer = RunWriter(self.run.trial, self.folder, self.last, self.run.storage)
            self.callback(self._writer.close)
        for _ in range(iterations):
            iteration, serial = self.last.get("training_iteration", 0) + 1, next(_serials)
            result = {
                "training_iteration": iteration,
                "timesteps_total": 100 * iteration,
                "episode_reward_mean": serial,
                "episodes_this_iter": 0,
                "time_total_s": 0.0,
                "time_this_iter_s": 0.0,
            }
            reason = reached(self.run.trial.stop, result)
            self.last = result | {"done": bool(reason), "stop_reason": reason}
            self._writer.write(self.last, self)
            if self.last["done"]:
                break
        return self

    def snapshot(self, with_buffers):
        serial = self.last["episode_reward_mean"]
        return Snapshot({"weight": torch.tensor([serial])}, {"serial": serial})


def train(*arguments, iterations=10**9, **options):
    with Command(*arguments, **options) as command:
        return command.train(iterations)


def plan(*arguments, **options):
    with Command(*arguments, **options) as command:
        return command


def numbers(folder):
    return [int(path.name.split("_")[1]) for path in numbered(folder)]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
