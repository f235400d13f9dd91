import math

import numpy as np
import pytest
import torch
from helpers import SMALL_PPO, Counting, Loop, make_trial

from algorithms.generalization.augmentations import Bandit
from algorithms.generalization.level_replay import LevelReplay, LevelReplayOptions
from procgen_kit.api import value_at
from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.training.preflight import prepare

PIXELS = {"env": "procgen_env_wrapper", "model": {"conv_filters": [[4, 16, 16]]}}
PIXELS |= {
    "num_envs_per_env_runner": 4,
    "train_batch_size": 32,
    "minibatch_size": 32,
    "num_epochs": 1,
}


def test_ppg_keeps_its_frames_as_bytes():
    loop = Loop(make_trial(run="PPG", aux_interval=3, aux_augmentations=["crop"], **PIXELS))
    assert ["aux_kl" in loop.train() for _ in range(4)] == [False, False, True, False]
    buffer = loop.algorithm.buffer
    assert (buffer.size, buffer.arrays["observations"].dtype) == (32, np.uint8)


def test_ppg_keeps_sequences_of_whole_episodes_too():
    model = {"fcnet_hiddens": [4], "use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 50}
    config = SMALL_PPO | {"model": model, "batch_mode": "complete_episodes", "aux_interval": 1}
    assert "aux_kl" in Loop(make_trial(run="PPG", **config)).train()


def test_idaac_hides_the_order_of_steps_from_its_discriminator():
    def order_loss(coeff):
        config = SMALL_PPO | {"lr": 0.03, "value_epochs": 1, "advantage_coeff": 0}
        config |= {"lambda": 1, "clip_param": 0.3, "kl_coeff": 0.2, "entropy_coeff": 0}
        config |= {"vf_loss_coeff": 1, "vf_clip_param": 10, "normalize_advantages": True}
        trial = make_trial(run="IDAAC", order_coeff=coeff, **config)
        return Loop(trial, Counting([4] * 8)).train(30)["order_loss"]

    assert order_loss(0) < 0.5 < 0.62 < order_loss(100)


def test_the_bandit_favours_the_best_arm_and_still_explores():
    bandit, arm = Bandit(3, 0.5), 0
    for _ in range(200):
        arm = bandit.choose(float(arm == 1))
    assert 1 < bandit.counts[0] < bandit.counts[1] / 20


def test_level_replay_ranks_by_score_and_mixes_in_staleness():
    levels = LevelReplay(
        LevelReplayOptions(temperature=1, staleness=0.5), {"num_levels": 4, "start_level": 10}
    )
    levels.note(torch.tensor([10, 10]), torch.tensor([-1.0, 3]))
    levels.note(torch.tensor([11]), torch.tensor([5.0]))
    assert levels.scores.tolist() == [2, 5, 0, 0]
    assert levels.probabilities().tolist() == pytest.approx(
        [(1 / 3 + 1) / 4, 2 / 3 / 4, 1 / 4, 1 / 4]
    )


def test_the_games_play_the_levels_that_replay_chooses():
    config = PIXELS | {
        "env": "stacked_procgen_env",
        "env_config": {"num_levels": 50, "start_level": 7},
    }
    loop = Loop(make_trial(level_replay={"temperature": 0.01, "staleness": 0}, **config))
    loop.algorithm.levels.note(torch.arange(7, 57), torch.eye(50)[5])
    batch = loop.sample().batch
    assert batch.extras["level_seeds"].unique().tolist() == [12]
    only = make_trial(**config | {"env_config": {"num_levels": 1, "start_level": 12}}).make_env([0])
    assert np.array_equal(batch.observations[0, 0], only.reset(np.arange(1))[0])
    loop.train()
    assert (loop.algorithm.levels.age == 0).nonzero().tolist() == [[5]]


@pytest.mark.parametrize("game", ["fruitbot", "maze", "starpilot", "bossfight", "chaser"])
def test_each_action_that_is_left_out_repeats_one_that_is_kept(game):
    def env(reduced):
        env_config = {"env_name": game, "reduced_actions": reduced, "num_levels": 1}
        return make_trial("procgen_env_wrapper", "RandomPolicy", env_config=env_config).make_env(
            [0] * 15
        )

    whole, rows = env(False), np.arange(15)
    whole.reset(rows)
    common = np.random.default_rng(0).choice([1, 3, 5, 7], 20)
    films = np.stack(
        [whole.step(a, rows).observations for each in common for a in (rows, rows * 0 + each)], 1
    )
    kept = env(True).kept
    assert len(kept) < 15
    assert {film.tobytes() for film in films} == {films[action].tobytes() for action in kept}


def test_frame_differences():
    def play(difference):
        env_config = {"env_name": "starpilot", "num_frames": 2, "frame_difference": difference}
        return (
            Loop(make_trial("stacked_procgen_env", "RandomPolicy", env_config=env_config))
            .sample(5)
            .batch
        )

    plain, changed = play(False).observations.int(), play(True).observations.int()
    assert changed[..., 3:].equal(plain[..., 3:])
    assert changed[..., :3].equal(plain[..., 3:] // 2 - plain[..., :3] // 2 + 128)


@pytest.mark.parametrize("normalization", ["batch", "group"])
def test_the_impala_cnn_pools_normalises_and_drops_out_only_while_learning(normalization):
    options = {
        "channels": [4, 6],
        "global_pooling": True,
        "dropout": 0.5,
        "normalization": normalization,
    }
    loop = Loop(make_trial(**PIXELS | {"model": {"custom_model": "impala_cnn_torch", **options}}))
    encoder, frames = loop.policy.encoder, loop.sample().batch.observations[0]
    assert encoder.layers[-2].in_features == 6
    assert loop.train()["kl"] > 0
    assert encoder(frames).equal(encoder(frames))
    assert not encoder.train()(frames).equal(encoder(frames))
    assert encoder.layers[2].norms[0].weight.ne(1).any()


def test_a_temperature_sharpens_rollout_and_is_refused_in_training():
    trial = make_trial(evaluation_config={"temperature": 0.5}, **SMALL_PPO)
    for each, share in ((trial, 0.75), (trial.for_rollout({}), 0.9)):
        policy = Loop(each).policy
        policy.action_head.bias.data[1] = math.log(3)
        assert policy.act(torch.zeros(10_000, 4), True)[0].float().mean() == pytest.approx(
            share, abs=0.02
        )
    with pytest.raises(InputError, match="under evaluation_config"):
        prepare([make_trial(temperature=0.5)], Machine(1, 0))


def test_weight_decay_is_adamws():
    loop = Loop(make_trial(weight_decay=0.5, **SMALL_PPO))
    weight, optimizer = loop.policy.action_head.weight, loop.algorithm.optimizer
    before, optimizer.lr = weight.detach().clone(), 0.1
    optimizer.step(lambda policy, _: (0 * policy.action_head.weight.sum(), {}), torch.zeros(1))
    torch.testing.assert_close(weight, 0.95 * before)


def test_cosine_and_plateau_schedules():
    config = {
        "lr": {"cosine": [[0, 3], [90, 1]]},
        "lr_on_plateau": {"patience": 10, "min_factor": 0.3},
    }
    loop = Loop(make_trial(**SMALL_PPO | config))
    assert [value_at(loop.trial.config.lr, at) for at in (0, 30, 45, 999)] == pytest.approx(
        [3, 2.5, 2, 1]
    )
    rates, batch = [], loop.sample().batch
    for step, score in ((0, 1), (9, 2), (18, 2), (19, 1), (29, 1)):
        loop.algorithm._note_return(score, step)
        rates.append(loop.algorithm._update(batch, 999)["lr"])
    assert rates == [1, 1, 1, 0.5, 0.3]
    assert loop.algorithm.optimizer.lr == 0.3
