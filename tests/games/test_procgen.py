import csv
import json
import math
import sys

import numpy as np
import pytest
from helpers import DATA, Loop, make_trial, run

from procgen_kit.environments import pools
from procgen_kit.errors import InputError
from procgen_kit.evaluation.episodes import play_episodes
from procgen_kit.evaluation.rollout import summarize
from procgen_kit.evaluation.video import VideoRecorder
from procgen_kit.games.facts import GAMES

TRACES = [json.loads(line) for line in (DATA / "procgen_traces.jsonl").read_text().splitlines()]
RANDOM_PLAY = list(csv.DictReader((DATA / "random_policy_returns.csv").read_text().splitlines()))
ONE = np.arange(1)


def procgen(seeds=(0,), env="procgen_env_wrapper", **options):
    return make_trial(env, "RandomPolicy", env_config=options).make_env(list(seeds))


@pytest.mark.parametrize("trace", TRACES, ids=lambda t: f"{t['game']}-{t['mode']}-{t['level']}")
def test_reproduces_openais_trace(trace):
    env = procgen(
        env_name=trace["game"],
        distribution_mode=trace["mode"],
        num_levels=1,
        start_level=trace["level"],
    )
    frames, rewards, ends = [env.reset(ONE)[0]], [], []
    for action in trace["actions"]:
        step = env.step(np.array([action]), ONE)
        frames.append(step.observations[0])
        rewards.append(step.rewards[0])
        ends.append(bool(step.terminated[0] or step.truncated[0]))
    assert rewards == pytest.approx([trace["rewards"].get(str(i), 0) for i in range(len(rewards))])
    assert ends == [False] * (len(ends) - 1) + [trace["ends"]]
    for index, means in trace["frame_means"].items():
        assert frames[int(index)].mean((0, 1)) == pytest.approx(means, abs=0.25)


def test_every_mode_of_every_game_plays():
    tasks = set()
    for name, game in GAMES.items():
        for mode in ("easy", "hard", *game.other_modes):
            env = procgen(env_name=name, distribution_mode=mode)
            env.reset(ONE)
            assert env.step(np.array([4]), ONE).observations[0] in env.observation_space
            tasks.add(env._pools[0]._task)
    specs = pools.import_envpool().registry.specs
    assert tasks == {task for task, spec in specs.items() if spec[0] == "envpool.procgen"}


@pytest.mark.parametrize(
    "option",
    [
        {"center_agent": False},
        {"paint_vel_info": True},
        {"use_generated_assets": True},
        {"use_backgrounds": False},
        {"restrict_themes": True},
        {"use_monochrome_assets": True},
    ],
    ids=str,
)
def test_option_changes_the_picture(option):
    plain, changed = (procgen(num_levels=1, start_level=3, **o).reset(ONE) for o in ({}, option))
    assert not np.array_equal(plain, changed)


def levels(seeds, resets=20, **options):
    env, seen = procgen(seeds, **options), []
    for _ in range(resets):
        env.reset(np.arange(len(seeds)))
        seen += env._meter.level_seeds.tolist()
    return seen


def test_levels_follow_the_range_and_the_seed():
    assert set(levels([1, 2], num_levels=3, start_level=100)) == {100, 101, 102}
    assert min(levels([1, 2], start_level=2_000_000_000)) >= 2_000_000_000
    assert levels([1, 2]) == levels([1, 2])
    assert len({*levels([1, 2]), *levels([3, 4])}) == 80


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"env_name": "coinrn"}, "Did you mean 'coinrun'"),
        ({"distribution_mode": "extreme"}, "coinrun has no distribution_mode 'extreme'"),
        ({"start_level": 2**31 - 5, "num_levels": 10}, "at most"),
        ({"num_levels": -1}, "num_levels"),
        ({"distribution_mode": "exploration", "num_levels": 5}, "one fixed level"),
    ],
)
def test_refuses_what_envpool_would_misread(options, message):
    with pytest.raises(InputError, match=message):
        procgen(**options)


def test_frame_stack_holds_the_last_frames_of_this_episode_only():
    stacked, plain = (
        procgen([1, 2], env=e) for e in ("stacked_procgen_env", "procgen_env_wrapper")
    )
    both, second = np.arange(2), np.array([1])
    history = [plain.reset(both)] * 4
    assert np.array_equal(stacked.reset(both), np.concatenate(history, -1))
    for _ in range(6):
        history.append(plain.step(np.array([7, 5]), both).observations)
        seen = stacked.step(np.array([7, 5]), both).observations
        assert np.array_equal(seen, np.concatenate(history[-4:], -1))
    first = plain.reset(second)
    stacked.reset(second)
    latest = plain.step(np.array([7, 7]), both).observations
    seen = stacked.step(np.array([7, 7]), both).observations
    assert np.array_equal(seen[0], np.concatenate([*history[-3:], latest], -1)[0])
    assert np.array_equal(seen[1], np.concatenate([first[0]] * 3 + [latest[1]], -1))


@pytest.mark.parametrize("row", RANDOM_PLAY, ids=lambda row: row["game"])
def test_random_play_scores_as_in_openais_package(row):
    trial = make_trial("procgen_env_wrapper", "RandomPolicy", env_config={"env_name": row["game"]})
    loop = Loop(trial, trial.make_env(list(range(16))))
    count = min(200, round(40_000 / float(row["length_mean"])))
    outcomes = list(play_episodes(loop.sampler.player, count, VideoRecorder(loop.env, None, 0)))
    error = float(row["return_standard_error"]) * math.sqrt(1 + 1000 / count)
    assert abs(summarize(outcomes, None)["mean_return"] - float(row["return_mean"])) < 3 * error


def test_a_win_leads_to_the_level_997_higher():
    """Action 5 wins this maze at once."""
    maze = {"env_name": "maze", "num_levels": 1}
    env = procgen([0, 1], **maze, start_level=303761048, use_sequential_levels=True)
    following, both = procgen(**maze, start_level=303761048 + 997), np.arange(2)
    env.reset(both)
    step = env.step(np.array([5, 4]), both)
    assert (step.rewards.tolist(), step.terminated.any()) == ([10, 0], False)
    assert np.array_equal(step.observations[0], following.reset(ONE)[0])
    assert env.step(np.array([4, 4]), both).info["level_seed"].tolist() == [303762045, 303761048]


def play(env, actions):
    """The last step. No earlier one may end the episode."""
    env.reset(ONE)
    *earlier, last = (env.step(np.array([action]), ONE) for action in actions)
    assert not any(step.terminated[0] or step.truncated[0] for step in earlier)
    return last


def test_a_win_in_exploration_mode_leads_to_the_next_hard_level():
    way_out = "7755115577777777557755551155551155115555557755777733777733337777557777775555"
    env = procgen(env_name="maze", distribution_mode="exploration", use_sequential_levels=True)
    step = play(env, map(int, way_out))
    assert (step.rewards[0], step.terminated[0]) == (10, False)
    following = procgen(
        env_name="maze", distribution_mode="hard", num_levels=1, start_level=158988835 + 997
    )
    assert np.array_equal(step.observations, following.reset(ONE))


@pytest.mark.parametrize(
    ("game", "mode", "level", "actions", "is_won"),
    [
        ("jumper", "memory", 114, [4] * 2000, False),
        ("jumper", "memory", 114, [4] * 1000 + [7] * 10, True),
        ("maze", "easy", 303761048, [4] * 500, False),
        ("maze", "easy", 303761048, [4] * 499 + [5], True),
    ],
)
def test_only_a_time_out_is_a_truncation(game, mode, level, actions, is_won):
    env = procgen(env_name=game, distribution_mode=mode, num_levels=1, start_level=level)
    step = play(env, actions)
    assert (step.rewards[0], step.terminated[0], step.truncated[0]) == (
        (10, True, False) if is_won else (0, False, True)
    )


def test_each_mode_reports_time_outs_at_the_games_own_limit():
    """The limits are the `timeout` of each game in OpenAI's source."""
    limits = {"bigfish": 6000, "bossfight": 4000, "plunder": 4000, "leaper": 500, "maze": 500}
    limits["jumper", "memory"] = 2000
    for name, game in GAMES.items():
        for mode in ("easy", "hard", *game.other_modes):
            pool = procgen(env_name=name, distribution_mode=mode)._pools[0]
            limit = pools.task_spec(pool._task, pool._settings).config.max_episode_steps
            assert limit == limits.get((name, mode), limits.get(name, 1000)), (name, mode)


def test_a_common_task_imports_few_families_and_leaves_envpool_whole():
    script = """
import sys
from procgen_kit.environments.pools import family
assert family("MazeEasy-v0") == "procgen"
assert family("CartPole-v1") == "classic_control"
assert not {"envpool.mujoco", "matplotlib"} & sys.modules.keys()
import envpool
assert {"Ant-v4", "MazeEasy-v0"} <= set(envpool.list_all_envs())
"""
    run([sys.executable, "-c", script])
