import importlib.util
import sys

import numpy as np
import pytest
from helpers import ROOT, Loop, make_trial

from procgen_kit.api import EnvPoolEnvs, FrameStackSpace, InputError
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins import registry

ONE, TWO = np.arange(1), np.arange(2)
needs_bsuite = pytest.mark.skipif(not importlib.util.find_spec("bsuite"), reason="needs bsuite")
FILES = [
    pytest.param(file, id=file.stem, marks=[needs_bsuite] if "bsuite" in file.name else [])
    for file in sorted(ROOT.glob("experiments/env_families/ppo-*.yaml"))
]


def make(name, seeds=(0,), **options):
    return make_trial(name, "RandomPolicy", env_config=options).make_env(list(seeds))


@pytest.mark.parametrize("file", FILES)
def test_each_experiment_makes_an_update(file):
    (trial,) = load_trials(file)
    small = {"num_envs_per_env_runner": 1, "train_batch_size": 16, "minibatch_size": 8}
    loop = Loop(trial.with_config(**small, num_epochs=1))
    assert np.isfinite(loop.train()["total_loss"])
    assert loop.timesteps == 16


@pytest.mark.parametrize(
    "name", [pytest.param("bsuite-catch", marks=needs_bsuite), "minigrid-empty"]
)
def test_the_quick_experiments_reach_their_marks(name):
    (trial,) = load_trials(ROOT / f"experiments/env_families/ppo-{name}.yaml")
    loop, threshold = Loop(trial), trial.stop["episode_reward_mean"]
    loop.train(5)
    while loop.mean_return(100) < threshold and loop.timesteps < trial.stop["timesteps_total"]:
        loop.train()
    assert loop.mean_return(100) >= threshold


@pytest.mark.parametrize(("options", "channels"), [({}, 1), ({"gray_scale": False}, 3)])
def test_atari_frames_stack_as_replay_assumes(options, channels):
    env, rng = make("Breakout-v5", **options), np.random.default_rng(0)
    assert isinstance(env.observation_space, FrameStackSpace)
    assert (env.observation_space.shape, env.observation_space.frames) == (
        (84, 84, 4 * channels),
        4,
    )
    for cut_off in (20, 2000, 1):  # A reset in mid-game, and one after the game's end.
        before = env.reset(ONE)
        assert (before == np.tile(before[..., :channels], 4)).all()
        for _ in range(cut_off):
            step = env.step(rng.integers(4, size=1), ONE)
            assert (step.observations[..., :-channels] == before[..., channels:]).all()
            before = step.observations
            if step.terminated[0]:
                break
        assert step.terminated[0] == (step.info["lives"][0] == 0) == (cut_off == 2000)


def test_atari_reports_the_raw_score_of_a_whole_game():
    trial = make_trial("SpaceInvaders-v5", "RandomPolicy")
    loop = Loop(trial)
    while not loop.outcomes:
        loop.sample(100)
    (game,) = loop.outcomes
    assert game.total_reward % 5 == 0 < game.total_reward  # Each alien is worth 5 to 30.
    assert game.length > 250


def test_ram_is_noisy_blank_and_repeated_as_often_as_asked():
    shares = {"blank_probability": 0.3, "repeat_probability": 0.1}
    env = make("partly_observed_atari", noise=0.05, num_frames=2, **shares)
    first = env.reset(ONE)[0]
    assert np.std(first[0] - env.game.reset_info["ram"][0] / 255) == pytest.approx(0.05, rel=0.2)
    steps = [env.step(ONE, ONE) for _ in range(500)]
    older, newer = np.concatenate([step.observations for step in steps]).swapaxes(0, 1)
    assert (older[1:] == newer[:-1]).all()
    after_a_picture = older.any(1)
    blank, repeated = ~newer.any(1), (older == newer).all(1)
    assert blank[after_a_picture].mean() == pytest.approx(0.3, abs=0.06)
    assert repeated[after_a_picture].mean() == pytest.approx(0.1, abs=0.05)
    ram = np.concatenate([step.info["ram"] for step in steps]) / 255
    assert np.std((newer - ram)[~blank & ~repeated]) == pytest.approx(0.05, rel=0.05)


def test_delayed_rewards_are_sums_and_the_score_is_the_true_one():
    late, prompt = make("delayed_mujoco", delay=3, max_episode_steps=7), make("Hopper-v5")
    late.reset(ONE), prompt.reset(ONE)
    paid, true = (
        [env.step(np.zeros((1, 3)), ONE).rewards[0] for _ in range(7)] for env in (late, prompt)
    )
    assert paid == pytest.approx([0, 0, sum(true[:3]), 0, 0, sum(true[3:6]), true[6]])
    assert late._meter.returns[0] == pytest.approx(sum(true))


def test_minigrid_features_are_one_hot_and_may_hold_the_mission():
    task = "MiniGrid-Fetch-5x5-N2-v0"
    raw = EnvPoolEnvs(task, {}, [0, 1]).reset(TWO)
    features = make("minigrid", (0, 1), task=task, see_mission=True).reset(TWO)
    cells, direction, letters = np.split(features, [980, 984], axis=1)
    assert (cells.reshape(2, 7, 7, 20)[..., :11].argmax(-1) == raw["image"][..., 0]).all()
    assert (direction.argmax(1) == raw["direction"]).all()
    text = "".join(chr(ord("a") + code) for code in letters[0].reshape(-1, 27).argmax(1))
    assert text.replace("{", " ").strip() == raw["mission"][0].tobytes().decode().strip("\0")


@needs_bsuite
def test_bsuite_envs_follow_their_seeds_even_where_bsuite_fixes_one():
    first, again, other = (
        make("bsuite", [seed], task="memory_size/16").reset(ONE).tolist() for seed in (1, 1, 2)
    )
    assert first == again != other


def test_only_making_bsuite_needs_it(workspace, monkeypatch):
    monkeypatch.setitem(sys.modules, "bsuite", None)
    assert "bsuite" in registry.load_all("envs")
    with pytest.raises(InputError, match=r"pip install 'bsuite"):
        make("bsuite")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("Pong-v5", {"reward_clip": True}, "config.clip_rewards"),
        ("Pong-v5", {"episodic_life": True}, "whole games"),
        ("partly_observed_atari", {"task": "Hopper-v5"}, "should be an Atari game"),
        ("partly_observed_atari", {"blank_probability": 0.9}, "at most 1"),
        ("delayed_mujoco", {"task": "Hoper-v5"}, "Did you mean 'Hopper-v5'"),
        ("minigrid", {"task": "CartPole-v1"}, "such as MiniGrid"),
        ("bsuite", {"task": "mnist_noise/0"}, "would download"),
        pytest.param("bsuite", {"task": "catch"}, "catch/19", marks=needs_bsuite),
    ],
)
def test_bad_options_are_explained(name, options, message):
    with pytest.raises(InputError, match=message):
        make(name, **options)


@pytest.mark.parametrize("name", ["LunarLander-v3", "minigrid"])
def test_videos_get_a_picture(name):
    env = make(name)
    env.reset(ONE)
    frame = env.render(0)
    assert (frame.dtype, frame.shape[2], frame.std() > 0) == (np.uint8, 3, True)
