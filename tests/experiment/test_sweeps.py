import json
import random
import re
from unittest import mock

import pytest
from helpers import SMALL_PPO, experiment, kit, results, write, write_experiments

from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.errors import InputError
from procgen_kit.experiment.ranges import Range
from procgen_kit.loading.trials import resolve_document
from procgen_kit.runs.planning import Run

PBT = {"type": "pbt", "perturbation_interval": 512}


def sweep(seeds=(), stop=None, top=None, **config):
    stop = stop or {"timesteps_total": 4096}
    return resolve_document({"a": experiment(stop=stop, top=top, **config)}, [], seeds)


@pytest.mark.parametrize(
    ("written", "allowed"),
    [
        ({"randint": [1, 4]}, {1, 2, 3}),
        ({"lograndint": [1, 4]}, {1, 2, 3}),
        ({"qrandint": [0, 10, 5]}, {0, 5, 10}),
        ({"quniform": [0.1, 0.3, 0.1]}, {0.1, 0.2, 0.3}),
        ({"choice": ["a", None]}, {"a", None}),
    ],
)
def test_a_range_gives_just_its_values(written, allowed):
    generator = random.Random(0)
    assert {Range.of(written).draw(generator) for _ in range(200)} == allowed


def test_loguniform_spreads_over_decades_and_narrow_ranges_stay_fine():
    generator = random.Random(0)
    draws = [Range.of({"loguniform": [1e-6, 1e-2]}).draw(generator) for _ in range(1000)]
    assert sum(draw < 1e-4 for draw in draws) == pytest.approx(500, abs=50)
    assert len({Range.of({"uniform": [0.999, 0.9999]}).draw(generator) for _ in range(50)}) > 45


def test_draws_repeat_and_are_shared_by_seeds():
    def rates(**top):
        trials = sweep([1, 2], top={"num_samples": 3, **top}, lr={"loguniform": [1e-5, 1e-3]})
        assert [trial.config.seed for trial in trials] == [1, 1, 1, 2, 2, 2]
        assert all(f"lr={trial.config.lr}" in trial.label for trial in trials)
        return [trial.config.lr for trial in trials]

    assert rates() == rates() != rates(search_seed=1)
    assert rates()[:3] == rates()[3:]
    assert len(set(rates())) == 3


def test_a_population_draws_the_values_that_config_leaves_out():
    scheduler = PBT | {"hyperparam_mutations": {"gamma": {"uniform": [0.5, 0.6]}}}
    trials = sweep(top={"num_samples": 2, "scheduler": scheduler})
    assert [0.5 <= trial.config.gamma <= 0.6 for trial in trials] == [True, True]


@pytest.mark.parametrize(
    ("top", "config", "message"),
    [
        ({}, {"lr": {"loguniform": [0, 1]}}, "config.lr: loguniform: its low"),
        ({}, {"lr": {"uniform": [2, 1]}}, "low below high"),
        ({"scheduler": "hyperband"}, {}, "asha or pbt"),
        ({"scheduler": {"type": "asha", "metric": "episode_reward_men"}}, {}, "Did you mean"),
        ({"scheduler": {"type": "asha", "grace_period": 1e9}, "num_samples": 2}, {}, "below stop"),
        (
            {"scheduler": PBT | {"hyperparam_mutations": {"gamma": [0.9, 2]}}, "num_samples": 2},
            {"gamma": 0.9},
            "hyperparam_mutations.gamma",
        ),
        (
            {"scheduler": PBT | {"hyperparam_mutations": {"lr": [1e-3]}}},
            {"gamma": {"grid_search": [0.9, 0.99]}},
            "differ in gamma",
        ),
    ],
)
def test_a_sweep_that_cannot_work_is_refused(top, config, message):
    with pytest.raises(InputError, match=message):
        sweep(top=top, **config)


def test_a_scheduler_with_one_trial_gets_a_notice():
    assert "no effect on one trial" in sweep(top={"scheduler": "asha"})[0].notices[0]


def test_asha_remembers_the_trials_before_a_resume(tmp_path):
    from procgen_kit.rllib.schedulers import scheduler_for

    scheduler = {"type": "asha", "grace_period": 1024, "reduction_factor": 2}
    trials = sweep(top={"num_samples": 3, "scheduler": scheduler})
    runs = [Run(t, tmp_path / t.label, None, is_finished=t is trials[0]) for t in trials]
    result = {"timesteps_total": 1024, "training_iteration": 1, "episode_reward_mean": 5}
    write(runs[0].folder / "result.json", json.dumps(result))
    asha = scheduler_for(runs, print)
    scores = zip(runs[1:], (4, 6), strict=True)
    verdicts = [asha._loses(str(r.folder), result | {"episode_reward_mean": s}) for r, s in scores]
    assert verdicts == [True, False]


@pytest.mark.slow
def test_asha_stops_a_loser_and_pbt_replaces_one(tmp_path):
    """With lr 0 a policy can only get better by taking another's weights."""
    config = SMALL_PPO | {"num_epochs": 8, "seed": 0, "lr": {"grid_search": [0.01, 0]}}
    mutations = {"hyperparam_mutations": {"lr": [0]}, "perturbation_interval": 10240}
    halving = {"type": "asha", "grace_period": 2048, "reduction_factor": 2}
    stop = {"timesteps_total": 14336}
    file = write_experiments(
        tmp_path,
        asha=experiment(stop=stop, top={"scheduler": halving}, **config),
        pbt=experiment(
            stop={"timesteps_total": 3 * 10240},
            top={"scheduler": PBT | mutations},
            **config | {"num_epochs": 2, "train_batch_size": 512},
        ),
    )
    command = ("train", "-f", file, "--local-dir", tmp_path, "--ray-num-cpus", 1)  # Turn by turn.
    text = kit(*command).stdout
    winner, loser = (next(tmp_path.glob(f"asha/*lr={lr}_*")) for lr in (0.01, 0))
    assert results(winner)[-1]["timesteps_total"] == 14336
    assert results(loser)[-1]["stop_reason"] == "scheduler"
    assert find_checkpoint(loser, print).description.result == results(loser)[-1]

    recipient = results(next(tmp_path.glob("pbt/*lr=0_*")))
    assert "lr=0 goes on from lr=0.01" in text
    assert [row["timesteps_total"] for row in recipient] == list(range(512, 30721, 512))
    assert recipient[-1]["episode_reward_mean"] > 2 * recipient[10]["episode_reward_mean"]
    assert recipient[-1]["hyperparameters"] == {"lr": 0}
    assert re.search(r"4 +asha lr=0 .* stopped early", text)
    assert kit(*command, "--resume").stdout.count("has already finished") == 4


def test_a_trial_keeps_its_own_clock_after_an_exploit(tmp_path, monkeypatch):
    from ray.tune.schedulers.pbt import _PBTTrialState

    from procgen_kit.rllib.schedulers import scheduler_for

    top = {"num_samples": 2, "scheduler": PBT | {"hyperparam_mutations": {"lr": [1e-3]}}}
    pbt = scheduler_for([Run(t, tmp_path / t.label, None) for t in sweep(top=top)], print)
    config = {"experiment": {"config": {"lr": 1e-3}}}
    recipient, donor = (mock.MagicMock(config=config) for _ in range(2))
    for trial, steps in ((recipient, 512), (donor, 4096)):
        state = pbt._trial_state[trial] = _PBTTrialState(trial)
        state.last_score, state.last_perturbation_time, state.last_train_time = 0, steps, steps
    operations = {"experiment": {"config": {"lr": "resample"}}}
    monkeypatch.setattr(pbt, "_get_new_config", lambda *_: (config, operations))
    pbt._exploit(mock.MagicMock(), recipient, donor)
    assert pbt._num_perturbations == 1
    state = pbt._trial_state[recipient]
    assert (state.last_perturbation_time, state.last_train_time) == (512, 512)
