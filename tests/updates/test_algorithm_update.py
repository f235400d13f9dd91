"""What the base classes do around every update: schedules, and the state that is saved."""

from types import SimpleNamespace

import pytest
import torch
from on_policy import PPO, build, make_batch, update
from torch import nn

from procgen_kit.api import InputError, Optimizer


def test_the_learning_rate_is_its_schedule_times_the_final_and_the_plateaus_factor():
    plateau = {"patience": 10, "factor": 0.5, "min_factor": 0.1}
    options = {"lr": [[0, 0.4], [100, 0]], "lr_final_factor": 0.2, "lr_on_plateau": plateau}
    algorithm, _ = build("A2C", stop={"timesteps_total": 100}, **options)
    batch = make_batch(algorithm)
    assert algorithm.timesteps == 0
    assert update(algorithm, batch)["lr"] == pytest.approx(0.4)
    algorithm._note_return(1, 0)
    algorithm._note_return(0, 15)
    algorithm._progress = 0.75
    expected = pytest.approx(0.3 * 0.5 * (0.25 + 0.75 * 0.2))
    assert update(algorithm, batch, 25)["lr"] == expected
    assert (algorithm.optimizer.lr, algorithm.timesteps) == (expected, 25)


@pytest.mark.parametrize("earlier", [0, 1, 3])
def test_a_network_that_only_another_optimiser_reaches_is_an_error(earlier):
    algorithm, _ = build("A2C")
    batch = make_batch(algorithm)
    for _ in range(earlier):
        update(algorithm, batch)
    algorithm.foreign = torch.optim.SGD(nn.Linear(1, 1).parameters())
    algorithm.forgotten = nn.Linear(1, 1)
    algorithm.forgotten(torch.ones(1)).backward()
    with pytest.raises(InputError, match="`forgotten` gets gradients"):
        update(algorithm, batch)


def with_parts(seed):
    algorithm, _ = build("PPO", **PPO)
    torch.manual_seed(seed)
    algorithm.head = nn.Linear(1, 1)
    algorithm.others = {"own": nn.Linear(1, 1), "same": algorithm.head}
    algorithm.optimizers = [Optimizer(algorithm.head, algorithm.config)]
    algorithm.scale, algorithm.rows, algorithm.seen = torch.randn(2), torch.randn(seed), [seed]
    algorithm.scale, algorithm.pickled = nn.Parameter(algorithm.scale), [nn.Linear(1, 1)]
    algorithm.saved_attributes += ("scale", "rows", "seen", "pickled")
    algorithm.buffer_attributes = ("seen",)
    return algorithm


def test_each_part_is_saved_once_and_a_tensor_is_restored_in_place():
    original, restored = with_parts(1), with_parts(2)
    state, scale = original._state(), restored.scale
    assert {"head", "others.own", "optimizers.0"} <= state.keys()
    assert not {"policy", "others.same", "seen", "pickled.0"} & state.keys()
    restored._restore(state | original._buffers())
    assert (restored.scale is scale, restored.seen) == (True, [1])
    found, expected = (
        (each.scale, each.rows, each.head.weight, each.others["own"].weight)
        for each in (restored, original)
    )
    torch.testing.assert_close(found, expected)
    assert restored._unclaimed(state | {"gone": 0}) == ["gone"]


def test_speeds_are_steps_over_seconds_since_they_were_last_read(monkeypatch):
    algorithm, _ = build("A2C")
    monkeypatch.setattr(
        "procgen_kit.learning.algorithm.time", SimpleNamespace(perf_counter=lambda: 10)
    )
    algorithm._note_time("replay", 30, 8)
    algorithm._note_time("replay", 20, 7)
    assert algorithm._speeds() == {"replay_steps_per_s": 10}
    assert algorithm._speeds() == {}
