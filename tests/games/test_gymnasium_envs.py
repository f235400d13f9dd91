"""The games as Gymnasium envs."""

import copy
import pickle
import runpy
import sys
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AutoresetMode
from helpers import DATA, ROOT, make_trial, run

from procgen_kit.errors import InputError
from procgen_kit.games.facts import GAMES

MAZE = {"distribution_mode": "easy", "num_levels": 1, "start_level": 303761048}
"""Action 5 wins this maze at once."""


def make(game="coinrun", **options):
    return gymnasium.make(f"procgen_kit:procgen-{game}-v0", **options)


def make_vec(game="coinrun", num_envs=2, **options):
    return gymnasium.make_vec(f"procgen_kit:procgen-{game}-v0", num_envs, **options)


def play(env, actions):
    """Each step's frame, reward and level, with a reset after each end."""
    seen = []
    for action in actions:
        frame, reward, terminated, truncated, info = env.step(action)
        seen.append((frame.tobytes(), reward, info["level_seed"]))
        if terminated or truncated:
            env.reset()
    return seen


@pytest.mark.parametrize("game", GAMES)
def test_passes_the_checker_and_returns_to_a_state(game):
    env = make(game, render_mode="rgb_array")
    with warnings.catch_warnings(action="error"):
        check_env(env.unwrapped)
    before, after = np.random.default_rng(0).integers(15, size=(2, 40))
    env.reset(seed=1)
    play(env, before)
    state, frame = env.unwrapped.get_state(), env.render()
    expected = play(env, after), env.reset()[1]
    for target in (env.unwrapped, make(game).unwrapped):
        assert np.array_equal(target.set_state(state), frame)
        assert (play(target, after), target.reset()[1]) == expected
    envs = make_vec(game)
    envs.reset()
    assert envs.step(envs.action_space.sample())[0] in envs.observation_space


def test_a_new_process_loads_a_state_without_torch_or_ray(tmp_path):
    env = make("dodgeball")
    env.reset(seed=3)
    play(env, [7, 9, 5] * 5)
    (tmp_path / "state").write_bytes(env.unwrapped.get_state())
    script = """if True:
        import sys, pathlib, procgen_kit
        assert not {"gymnasium", "numpy"} & sys.modules.keys()
        import gymnasium
        gymnasium.make_vec("procgen_kit:procgen-maze-v0", 2).reset()
        env, folder = gymnasium.make("procgen_kit:procgen-dodgeball-v0"), pathlib.Path(sys.argv[1])
        env.unwrapped.set_state((folder / "state").read_bytes())
        (folder / "frame").write_bytes(env.unwrapped.step(1)[0].tobytes())
        assert not {"torch", "ray"} & sys.modules.keys()
    """
    run([sys.executable, "-c", script, tmp_path])
    assert (tmp_path / "frame").read_bytes() == env.step(1)[0].tobytes()


def test_a_stored_state_loads():
    """It is three idle steps into the maze."""
    env = make("maze", distribution_mode="easy").unwrapped
    env.set_state((DATA / "game_state_1.json").read_bytes())
    _, reward, terminated, _, info = env.step(5)
    assert (reward, terminated, info["level_seed"]) == (10, True, MAZE["start_level"])


def test_a_state_spans_sequential_levels_and_survives_copying():
    env = make("maze", **MAZE, use_sequential_levels=True)
    env.reset()
    assert env.step(5)[1:3] == (10, False)
    copies = copy.deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = play(env, [1, 3, 5, 7])
    assert expected[0][2] == MAZE["start_level"] + 997
    assert [play(each, [1, 3, 5, 7]) for each in copies] == [expected] * 2


def test_exploration_mode_has_a_state_but_no_other_level():
    env = make("maze", distribution_mode="exploration").unwrapped
    assert env.reset()[1] == {"level_seed": 158988835}
    frame = env.step(7)[0]
    assert np.array_equal(env.set_state(env.get_state()), frame)
    with pytest.raises(InputError, match="one fixed level"):
        env.reset(options={"level_seed": 1})


@pytest.mark.parametrize("maker", [make, make_vec])
def test_a_seed_repeats_in_mid_episode_and_a_level_can_be_chosen(maker):
    env = maker(num_levels=50, start_level=1000)
    first, info = env.reset(seed=5)
    env.step(env.action_space.sample())
    assert np.array_equal(env.reset(seed=5)[0], first)
    assert not np.array_equal(env.reset(seed=6)[0], first)
    assert np.array_equal(maker(num_levels=50, start_level=1000, rand_seed=5).reset()[0], first)

    frames, info = env.reset(options={"level_seed": 123})
    options = {"distribution_mode": "hard", "num_levels": 1, "start_level": 123}
    trial = make_trial("procgen_env_wrapper", "RandomPolicy", env_config=options)
    assert (frames == trial.make_env([0]).reset(np.arange(1))).all()
    assert np.all(info["level_seed"] == 123)
    levels = np.ravel([env.reset()[1]["level_seed"] for _ in range(5)])
    assert len(set(levels)) > 1
    assert set(levels) <= set(range(1000, 1050))


@pytest.mark.parametrize("mode", AutoresetMode)
def test_the_native_vector_env_steps_as_gymnasiums_own(mode):
    native = make_vec("maze", 3, **MAZE, autoreset_mode=mode)
    sync = make_vec(
        "maze", 3, **MAZE, vectorization_mode="sync", vector_kwargs={"autoreset_mode": mode}
    )
    assert not isinstance(native, gymnasium.vector.SyncVectorEnv)
    assert native.metadata["autoreset_mode"] is mode
    assert np.array_equal(native.reset(seed=0)[0], sync.reset(seed=0)[0])
    for actions in ([5, 4, 4], [4, 5, 4], [5, 5, 5], [5, 5, 5], [4, 4, 4]):
        (*ours, info), (*theirs, their_info) = native.step(actions), sync.step(actions)
        np.testing.assert_equal(ours, theirs)
        assert ("final_obs" in info) == ("final_obs" in their_info)
        for key in {"level_seed", "final_obs", "_final_obs"} & info.keys():
            np.testing.assert_equal(list(info[key]), list(their_info[key]))
        if mode is AutoresetMode.DISABLED and ours[2].any():
            frames = [each.reset(options={"reset_mask": ours[2]})[0] for each in (native, sync)]
            assert np.array_equal(*frames)


def test_gymnasiums_wrappers_work_in_a_cleanrl_loop():
    wrappers = gymnasium.wrappers
    env = wrappers.FrameStackObservation(wrappers.GrayscaleObservation(make()), 4)
    assert env.reset()[0].shape == env.step(0)[0].shape == (4, 64, 64)

    envs = wrappers.vector.RecordEpisodeStatistics(make_vec("maze", **MAZE))
    envs = wrappers.vector.NormalizeReward(wrappers.vector.NormalizeObservation(envs))
    envs = wrappers.vector.DictInfoToList(envs)
    envs.reset(seed=0)
    infos = [info for action in (4, 5, 4, 4, 4, 5) for info in envs.step(np.array([action, 4]))[4]]
    episodes = [(info["episode"]["r"], info["episode"]["l"]) for info in infos if "episode" in info]
    assert episodes == [(10, 2), (10, 3)]


def test_each_env_of_a_vector_can_be_given_a_level():
    envs = make_vec(num_envs=3, render_mode="rgb_array")
    frames, _ = envs.reset(options={"level_seed": [7, 8, 7]})
    assert np.array_equal(frames[0], frames[2])
    assert np.array_equal(envs.render(), frames)
    assert envs.step([4, 4, 4])[4]["level_seed"].tolist() == [7, 8, 7]


def test_the_stable_baselines3_example_trains(monkeypatch):
    pytest.importorskip("stable_baselines3")
    monkeypatch.setattr(sys, "argv", ["example", "64"])
    model = runpy.run_path(str(ROOT / "examples/games_under_stable_baselines3.py"))["model"]
    assert (model.num_timesteps, model._n_updates) == (64, 3)


def state_of(game, **options):
    env = make(game, **options)
    env.reset(seed=0)
    return env.unwrapped.get_state()


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda env: env.reset(options={"level_seed": -1}), "from 0 to 2147483646, not -1"),
        (lambda env: env.reset(options={"level_seed": 2**31 - 1}), "from 0 to 2147483646"),
        (lambda env: env.reset(options={"level_seed": 1.5}), "whole number"),
        (lambda env: env.reset(options={"level_sed": 1}), "Did you mean 'level_seed'"),
        (lambda env: env.step(-1), "from 0 to 14"),
        (lambda env: env.set_state(state_of("coinrun")), "'coinrun', but this env has 'maze'"),
        (lambda env: env.set_state(state_of("maze")), "distribution_mode 'hard'"),
        (lambda env: env.set_state(env.get_state()[:-9]), "damaged"),
        (lambda env: env.set_state(None), "damaged"),
        (lambda env: env.set_state(env.get_state().replace(b"[]", b"[5,5]")), "outlasts"),
        (lambda env: env.set_state(env.get_state().replace(b'n":1', b'n":2')), "Upgrade"),
        (lambda _: make(distribution_mode="extreme"), "coinrun has no distribution_mode"),
        (lambda _: make(num_level=3), "Did you mean 'num_levels'"),
        (lambda _: make(debug=True), "debug build"),
        (lambda _: make_vec(num_envs=0), "num_envs"),
        (lambda _: make_vec().reset(options={"level_seed": [1, 2, 3]}), "each of 2 envs"),
    ],
)
def test_bad_input_gets_one_line_and_leaves_the_episode_as_it_was(mistake, message):
    env = make("maze", **MAZE).unwrapped
    env.reset()
    with pytest.raises(InputError, match=message) as caught:
        mistake(env)
    assert "\n" not in str(caught.value)
    assert env.step(5)[1:3] == (10, True)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(5)


def test_an_unknown_game_is_named():
    with pytest.raises(gymnasium.error.NameNotFound, match="Did you mean: `procgen-coinrun`"):
        make("coinrn")
