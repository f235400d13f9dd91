"""That the benchmarks compare like with like. Nothing is timed."""

import numpy as np
import pandas
import pytest
from helpers import SMALL_PPO, Loop, experiment, make_trial

import procgen_kit as pk
from benchmarks import ppo_speed
from benchmarks.search import __main__ as search
from benchmarks.workloads import WORKLOADS
from envs.frame_stack import FrameDifference
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.registry import use_workspace


@pytest.mark.parametrize("load", WORKLOADS.values())
def test_the_peers_have_the_kits_network(load, tmp_path):
    ppo_speed.kit(load, tmp_path)
    policy = Loop(load_trials(tmp_path / "speed.yaml")[0]).policy
    ours, theirs = (list(each.parameters()) for each in (policy.encoder, load.make_network()))
    assert [each.shape for each in ours] == [each.shape for each in theirs]
    assert policy.value_encoder is None


def test_the_count_of_operations_is_the_known_one():
    assert WORKLOADS["impala"].flops_per_step() == pytest.approx(612e6, rel=0.03)


def test_the_peers_see_the_kits_frame_differences():
    pool = WORKLOADS["cpu-hour"].make_pool(2)
    first = pool.reset()[0]
    second = pool.step(np.array([7, 7]))[0]
    stack = FrameDifference(Loop(make_trial("procgen_env_wrapper", "RandomPolicy")).env, 2).stack
    assert np.array_equal(second, stack([first[..., 3:], second[..., 3:]]))
    assert (second[..., :3] != 128).any()
    assert (pool.reset(np.array([1], np.int32))[0][..., :3] == 128).all()


@pytest.mark.parametrize(
    "sweep", sorted((search.WORKSPACE / "sweeps").glob("*.yaml")), ids=lambda f: f.stem
)
def test_each_sweep_of_the_search_still_names_its_recorded_runs(sweep):
    use_workspace(search.WORKSPACE)
    trials = {(t.name, t.game, t.config.seed) for t in load_trials(sweep)}
    rows = pandas.read_csv(search.WORKSPACE / "results.csv").query("sweep == @sweep.stem")
    assert set(zip(rows.setting, rows.game, rows.seed, strict=True)) <= trials
    assert {game for _, game, _ in trials} <= set(search.TUNING_GAMES)


def test_the_searchs_inverse_dynamics_task_learns_the_last_action():
    use_workspace(search.WORKSPACE)
    config = SMALL_PPO | {"num_epochs": 4, "lr": 0.01, "model": {"vf_share_layers": True}}
    values = experiment("CliffWalking-v1", "InverseDynamicsPPO", **config)
    with pk.Trainer(values, seed=0) as trainer:
        results = [trainer.step()["learners"]["default_policy"] for _ in range(4)]
    assert results[-1]["inverse_dynamics_loss"] < 0.9 * results[0]["inverse_dynamics_loss"]
