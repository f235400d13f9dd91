"""The mechanisms of the algorithms that learn from data alone, and starting from their weights."""

import shutil

import numpy as np
import pytest
import torch
from helpers import (
    SMALL_PPO,
    Loop,
    experiment,
    kit,
    make_trial,
    results,
    save,
    write,
    write_experiments,
)
from PIL import Image
from recorded import random_play, some_images, write_d4rl, write_images

from procgen_kit.errors import InputError, collecting_notices
from procgen_kit.evaluation.rollout import Rollout
from procgen_kit.experiment.machine import Machine
from procgen_kit.loading.stored import stored_trial
from procgen_kit.training.preflight import prepare

EXACTLY = {"atol": 0, "rtol": 0}
MODEL = {"fcnet_hiddens": [16], "fcnet_activation": "relu"}
QUICK = {"model": MODEL, "lr": 0.02, "train_batch_size": 32, "rollout_fragment_length": 2}
SEEN = np.random.default_rng(0).normal(size=(64, 4)).astype(np.float32)
RESNET = {"custom_model": "resnet", "channels": [4, 8], "blocks": [1, 1], "stem_stride": 1}


def trained(folder, run, actions, rewards, updates=100, **config):
    """On episodes of one step, so that Q is the reward."""
    env, seen = ("CartPole-v1", SEEN) if actions.ndim == 1 else ("Pendulum-v1", SEEN[:, :3])
    ends = {"terminals": np.ones(64), "timeouts": np.zeros(64)}
    file = write_d4rl(folder / "a.h5", observations=seen, actions=actions, rewards=rewards, **ends)
    loop = Loop(make_trial(env, run, input=file, updates_per_round=updates, **QUICK | config))
    loop.train()
    return loop, torch.tensor(seen)


def test_bc_copies_the_actions_whatever_the_rewards(tmp_path):
    actions = (SEEN[:, 0] > 0).astype(int)
    (first, seen), (second, _) = (trained(tmp_path, "BC", actions, r) for r in SEEN.T[:2])
    torch.testing.assert_close(first.policy.state_dict(), second.policy.state_dict(), **EXACTLY)
    assert (first.policy.act(seen, False)[0].numpy() == actions).mean() > 0.95


@pytest.mark.parametrize("is_discrete", [True, False])
def test_cql_lowers_q_on_actions_outside_the_data(is_discrete, tmp_path):
    def gap(weight):
        actions = np.zeros(64, int) if is_discrete else np.zeros((64, 1))
        loop, seen = trained(tmp_path, "CQL", actions, -np.ones(64), 60, min_q_weight=weight)
        critics = loop.algorithm.critics
        if is_discrete:
            inside, outside = critics(seen).unbind(-1)
        else:
            inside = critics(seen, torch.zeros(64, 1))
            outside = torch.maximum(*(critics(seen, torch.full((64, 1), a)) for a in (-0.8, 0.8)))
        return (inside - outside).mean().item()

    assert gap(0) < 0.1
    assert gap(1) > 1


def test_td3bc_moves_from_the_data_towards_q_as_far_as_alpha_lets_it(tmp_path):
    def action(alpha, scale=1):
        actions = np.linspace(-2, 0, 64)[:, None]
        rewards = scale * (4 + 2 * actions[:, 0])
        loop, seen = trained(tmp_path, "TD3BC", actions, rewards, 120, alpha=alpha)
        return loop.policy(seen).mean().item()

    assert action(0) == pytest.approx(-0.5, abs=0.05)
    assert -0.45 < action(0.25) < -0.2
    assert -0.45 < action(0.25, scale=5) < -0.2
    assert action(100) > 0.5


@pytest.mark.parametrize("run", ["BC", "CQL", "TD3BC"])
def test_play_teaches_an_offline_algorithm_nothing(run):
    def weights(envs):
        config = QUICK | {"num_envs_per_env_runner": envs, "explore": False}
        config |= {"observation_filter": "MeanStdFilter", "updates_per_round": 2}
        loop = Loop(make_trial("Pendulum-v1", run, input=random_play("Pendulum-v1"), **config))
        loop.train(2)
        return loop.policy.state_dict()

    found = weights(1)
    torch.testing.assert_close(found, weights(3), **EXACTLY)
    assert {int(v) for name, v in found.items() if name.endswith("moments.0.count")} == {78}


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("BC", {"gamma": 0.9}),
        ("CQL", {"replay_buffer_config": {"capacity": 9999}}),
        ("TD3BC", {"normalize_rewards": True}),
        ("DQfD", {"curiosity": {}}),
        ("GAIL", {"lr_on_plateau": {"patience": 5}}),
    ],
)
def test_a_key_that_cannot_apply_is_refused(run, config):
    with pytest.raises(InputError, match=f"{next(iter(config))} is not available"):
        make_trial(run=run, input="any", **config)


def classifier(folder, **config):
    options = {"folder": str(folder), "image_size": 8}
    config = QUICK | {"env_config": options, "updates_per_round": 3} | config
    return Loop(make_trial("image_folder", "Classifier", **config))


def test_a_classifier_learns_and_its_return_is_its_top_1(tmp_path):
    folder = write_images(tmp_path / "my images", classes=8)
    config = {"num_envs_per_env_runner": 16, "model": RESNET, "updates_per_round": 20}
    loop = classifier(folder, **config)
    before = loop.algorithm.validate()
    assert (before["top1_accuracy"], before["top5_accuracy"]) == pytest.approx((1 / 8, 5 / 8), 0.5)
    metrics = loop.train(2)
    assert 0.5 < metrics["top1_accuracy"] <= metrics["top5_accuracy"]
    loop.sample()
    assert loop.mean_return(32) == metrics["top1_accuracy"]


def test_it_learns_from_train_and_is_scored_on_val(tmp_path):
    write_images(tmp_path, classes=2)
    for old, new in (("class 0", "x"), ("class 1", "class 0"), ("x", "class 1")):
        (tmp_path / "val" / old).rename(tmp_path / "val" / new)
    metrics = classifier(tmp_path, updates_per_round=10).train(2)
    assert (metrics["train_top1_accuracy"], metrics["top1_accuracy"]) == (1, 0)


def test_images_are_read_as_people_save_them(tmp_path):
    grey = np.arange(64, dtype=np.uint8).reshape(8, 8) * 4
    write_images(tmp_path)
    folder, picture = tmp_path / "train/class 0", Image.fromarray(grey)
    for old in folder.iterdir():
        old.unlink()
    for name, mode in {"a.PNG": "L", "b.png": "RGBA", "c.Bmp": "RGB", "d.png": "P"}.items():
        picture.convert(mode).save(folder / name)
    Image.fromarray(grey.astype(np.uint16) * 257).save(folder / "e.png")
    Image.fromarray(np.pad(grey, ((0, 0), (3, 3)))).save(folder / "f.tiff")
    for junk in (
        "train/.DS_Store",
        "train/class 0/._a.PNG",
        "val/.cache/a.png",
        "val/class 1/a.txt",
    ):
        write(tmp_path / junk, "junk")
    with collecting_notices() as notices:
        images = classifier(tmp_path).algorithm.training
    assert ".txt" in notices[0]
    assert images.labels.tolist() == [0] * 6 + [1] * 4 + [2] * 4
    assert (images.centred(range(6)) == grey[..., None]).all()

    flipped = images.augmented([0] * 20, 1, True, np.random.default_rng(0))
    assert {each[0, 0, 0] for each in flipped} == {grey[0, 0], grey[0, -1]}
    cropped = images.augmented([0] * 20, 0.2, False, np.random.default_rng(0))
    assert len({each.tobytes() for each in cropped}) == 20


def test_a_faulty_folder_is_refused(tmp_path):
    def refused(message):
        with pytest.raises(InputError, match=message):
            classifier(tmp_path).train()

    refused("no folder .*train")
    write_images(tmp_path)
    write(tmp_path / "train/class 1/9.jpg", "junk")
    refused("9.jpg cannot be read")
    (tmp_path / "train/class 3").mkdir()
    refused("class 3 has no images")
    (tmp_path / "val/class 4").mkdir()
    refused("class 4 is a class that train/ lacks")
    with pytest.raises(InputError, match="needs `env: image_folder`"):
        Loop(make_trial(run="Classifier"))


@pytest.mark.parametrize("run", ["PPO", "DQN", "SAC"])
def test_a_classifiers_encoder_starts_an_agent_on_procgen(run, tmp_path):
    source = classifier(some_images(), model=RESNET)
    source.train()
    save(source, tmp_path / "run/checkpoint_1")
    config = {"model": RESNET, "encoder_from": str(tmp_path / "run")}
    loop = Loop(make_trial("procgen_env_wrapper", run, **config))
    parts = torch.nn.ModuleList(loop.algorithm._parts(torch.nn.Module).values())
    copies = [each for each in parts.modules() if type(each).__name__ == "ResNet"]
    assert len(copies) == {"PPO": 1, "DQN": 2, "SAC": 5}[run]
    for each in copies:
        torch.testing.assert_close(each.state_dict(), source.policy.encoder.state_dict(), **EXACTLY)

    shutil.rmtree(tmp_path / "run")  # Rollout has no need of it.
    assert list(Rollout.of(save(loop, tmp_path / "checkpoint_2"), {"horizon": 2}, 1, 0).play())


def test_ppo_starts_from_a_clone_that_fits(tmp_path):
    clone, seen = trained(tmp_path, "BC", (SEEN[:, 0] > 0).astype(int), np.ones(64), 5)
    source = str(save(clone, tmp_path / "checkpoint_1").folder)

    def ppo(**config):
        return Loop(make_trial(**SMALL_PPO | {"model": MODEL} | config), seed=1).policy

    assert ppo(policy_from=source)(seen)[0].equal(clone.policy(seen)[0])
    by_folder = make_trial(**SMALL_PPO | {"model": MODEL, "policy_from": str(tmp_path)})
    assert prepare([by_folder], Machine(1, 0))[0].config.policy_from == source
    policy = ppo(encoder_from=source)
    assert policy.features(seen).equal(clone.policy.features(seen))
    assert not policy(seen)[0].equal(clone.policy(seen)[0])
    for config, message in (
        ({"model": {"fcnet_hiddens": [9]}}, "do not fit"),
        ({"model": {"fcnet_hiddens": [16, 16]}}, "no model with these layers"),
        ({"observation_filter": "MeanStdFilter"}, "observation_filter: NoFilter"),
    ):
        with pytest.raises(InputError, match=f"config.encoder_from: .*{message}"):
            ppo(encoder_from=source, **config)


@pytest.mark.slow
def test_a_launch_reports_the_score_and_resumes(tmp_path):
    shutil.copytree(random_play("CartPole-v1"), tmp_path / "my data")
    config = QUICK | {"input": "my data", "reference_returns": [0, 50], "evaluation_interval": 1}
    config |= {"rollout_fragment_length": 200, "updates_per_round": 5}
    file = write_experiments(tmp_path, a=experiment(run="CQL", **config))
    for iterations in (1, 2):
        stop = f"stop.training_iteration={iterations}"
        kit("train", "-f", file, "--set", stop, "--local-dir", "out", "--resume", cwd=tmp_path)
    last = results(tmp_path / "out")[-1]
    assert last["learners"]["default_policy"]["updates"] == 10
    for section in (last, last["evaluation"]):
        assert section["normalized_score"] == pytest.approx(2 * section["episode_reward_mean"])


@pytest.mark.parametrize(
    ("run", "before"),
    [
        ("CQL", {"backup_entropy": True}),
        ("DQfD", {"l2_coeff": 0}),
        (
            "League",
            {"verification_share": 0, "curriculum_win_rate": 0, "exploiter_must_beat": "average"},
        ),
    ],
)
def test_a_run_stored_by_release_1_keeps_the_update_that_it_had(run, before):
    trial = make_trial("matrix_game", run) if run == "League" else make_trial(run=run, input="any")
    stored = trial.to_dict()
    assert all(stored["config"].pop(key) != value for key, value in before.items())
    config = stored_trial("test", stored).config
    assert {key: getattr(config, key) for key in before} == before
