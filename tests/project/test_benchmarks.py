"""That the benchmarks compare like with like. Nothing is timed."""

import pytest
from helpers import Loop

from benchmarks import ppo_speed
from benchmarks.workloads import WORKLOADS
from procgen_kit.loading.trials import load_trials


@pytest.mark.parametrize("load", WORKLOADS.values())
def test_the_peers_have_the_kits_network(load, tmp_path):
    ppo_speed.kit(load, tmp_path)
    policy = Loop(load_trials(tmp_path / "speed.yaml")[0]).policy
    ours, theirs = (list(each.parameters()) for each in (policy.encoder, load.make_network()))
    assert [each.shape for each in ours] == [each.shape for each in theirs]
    assert policy.value_encoder is None


def test_the_count_of_operations_is_the_known_one():
    assert WORKLOADS["impala"].flops_per_step() == pytest.approx(612e6, rel=0.03)
