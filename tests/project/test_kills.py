"""That `benchmarks.kills` would notice a loss. Nothing is killed here."""

import shutil

import pytest

from benchmarks import kills
from procgen_kit.training.trainer import Trainer


def train(folder, iterations, **options):
    experiment = kills.experiment("DQN")
    with Trainer(experiment, local_dir=folder / "local", resume=True, **options) as trainer:
        for _ in range(iterations):
            trainer.step()
    return trainer.run_dir


def test_a_hundred_kills_cover_every_scenario():
    shares = kills.plan(100)
    assert [n for scenario, n in shares.items() if scenario.is_tune] == [4] * 4
    assert [n for scenario, n in shares.items() if not scenario.is_tune] == [21] * 4


def test_a_resume_from_an_older_checkpoint_is_a_loss(tmp_path):
    run = train(tmp_path, 2)
    before = kills.Stored.read(tmp_path)
    shutil.rmtree(run / "checkpoint_000002")
    with pytest.raises(kills.LossError, match="checkpoint 2 is gone"):
        kills.check_kept(before, kills.Stored.read(tmp_path))

    unsaved = kills.Stored.read(tmp_path)
    train(tmp_path, 1)
    with pytest.raises(kills.LossError, match="before the checkpoint changed"):
        kills.check_kept(before, kills.Stored.read(tmp_path))
    kills.check_kept(unsaved, kills.Stored.read(tmp_path))
    shutil.rmtree(run / "superseded")
    with pytest.raises(kills.LossError, match="a result is gone"):
        kills.check_kept(unsaved, kills.Stored.read(tmp_path))


def test_the_counters_show_a_replay_buffer_that_was_not_restored(tmp_path):
    def counters(name, *launches, buffers=True):
        overrides = {"checkpoint_buffers": buffers}
        runs = [train(tmp_path / name, count, overrides=overrides) for count in launches]
        return kills.counters(runs[-1])

    whole = counters("whole", 2)
    assert counters("resumed", 1, 1) == whole
    assert counters("lossy", 1, 1, buffers=False) != whole
