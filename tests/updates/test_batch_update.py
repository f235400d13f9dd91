"""What a batch says of each transition, and how batches are joined and cut into minibatches."""

import pickle

import pytest
import torch
from helpers import CPU
from torch.testing import assert_close

from procgen_kit.learning.batch import Batch, chain, join, minibatch_indices


def numbered(first, steps, envs, terminated=(), truncated=(), source=0):
    """Step (t, env) is `first + 10 t + env`, and the last observation of a time-out minus that."""
    seen = first + 10.0 * torch.arange(steps + 1)[:, None] + torch.arange(envs)
    ends = torch.zeros(2, steps, envs, dtype=torch.bool)
    for flags, places in zip(ends, (terminated, truncated), strict=True):
        for place in places:
            flags[place] = True
    own = seen[:-1]
    return Batch(seen, own.long(), own / 2, *ends, {"values": own * 2}, -own[ends[1]], source)


def test_a_transition_leads_to_the_next_observation_or_to_that_of_its_time_out():
    batch = numbered(100, 3, 2, terminated=[(0, 1)], truncated=[(1, 0), (2, 1)])
    assert batch.size == 6
    assert batch.ended.tolist() == [[False, True], [True, False], [False, True]]
    assert batch.next_observations().tolist() == [[110, 101], [-110, 121], [130, -121]]
    values = batch.next_values(batch.extras["values"], lambda seen: 3 * seen)
    assert values.tolist() == [[220, 0], [-330, 242], [390, -363]]


def test_joined_batches_keep_each_time_out_with_its_step():
    longer = numbered(100, 4, 2, truncated=[(1, 0), (2, 1), (3, 0)])
    shorter = numbered(200, 3, 1, terminated=[(1, 0)], truncated=[(0, 0), (2, 0)])
    joined = join([longer, shorter])
    assert joined.observations[:, 1:].tolist() == [[101, 200], [111, 210], [121, 220], [131, 230]]
    assert_close(joined.extras["values"], 2 * joined.observations[:-1])
    assert joined.timeout_observations.tolist() == [-200, -110, -121, -220]
    assert join([longer]) is longer


def test_time_outs_of_one_step_stay_in_the_order_of_their_envs():
    everywhere = [(time, env) for time in range(2) for env in range(20)]
    joined = join([numbered(first, 2, 20, truncated=everywhere) for first in (100, 200)])
    assert_close(joined.next_observations(), -joined.observations[:-1])


def test_chained_episodes_keep_only_the_final_observation_of_the_last():
    chained = chain([numbered(first, 2, 1, truncated=[(1, 0)]) for first in (100, 200, 300)])
    assert chained.observations[:, 0].tolist() == [100, 110, 200, 210, 300, 310, 320]
    assert chained.next_observations()[:, 0].tolist() == [110, -110, 210, -210, 310, -310]


def test_a_batch_can_be_pickled_and_moved():
    batch = numbered(100, 2, 2, truncated=[(1, 0)], source=3)
    assert_close(vars(pickle.loads(pickle.dumps(batch))), vars(batch))
    assert batch.to(CPU) is batch
    moved = batch.to(torch.device("meta"))
    assert (moved.extras["values"].is_meta, moved.source) == (True, 3)


@pytest.mark.parametrize(("size", "sizes"), [(5, [5, 5]), (4, [4, 3, 3]), (11, [10])])
def test_minibatches_are_equal_parts_of_one_shuffled_pass(size, sizes):
    torch.manual_seed(0)
    parts = minibatch_indices(10, size, CPU)
    assert [len(part) for part in parts] == sizes
    assert sorted(order := torch.cat(parts).tolist()) == list(range(10)) != order
