"""The rules of each multi-agent game."""

import importlib.util
import math
import sys

import numpy as np
import pytest
from multi_agent_games import (
    assert_within_spaces,
    choices,
    make,
    play,
    random_actions,
)

from envs.multi_agent.go_bigger import Collisions
from envs.multi_agent.overcooked import Overcooked
from procgen_kit.api import InputError


@pytest.mark.parametrize("continuous", [False, True])
@pytest.mark.parametrize("scenario", choices("particle_world", "scenario"))
def test_particle_worlds_play_as_the_librarys_own(scenario, continuous):
    env = make("particle_world", scenario=scenario, continuous_actions=continuous)
    module = importlib.import_module(f"mpe2.{scenario}.{scenario}")
    original, rng = module.parallel_env(continuous_actions=continuous), np.random.default_rng(0)
    env.new_seed = lambda: 5
    (seen, _), _ = env.reset(), original.reset(seed=5)
    while original.agents:
        actions = random_actions(env, seen, rng)
        ours, theirs = env.step(actions), original.step(actions)
        for agent in env.possible_agents:
            assert ours[0][agent] == pytest.approx(theirs[0][agent], abs=1e-5)
            assert ours[1][agent] == pytest.approx(theirs[1][agent], abs=1e-5)
        assert ours[2:4] == theirs[2:4]
    assert not env.agents


@pytest.mark.parametrize(
    ("near", "config", "reward"),
    [
        (0, {"lone_penalty": 0.5}, 0),
        (1, {}, 0),
        (1, {"lone_penalty": 0.5}, -0.5),
        (2, {"lone_penalty": 0.5}, 1),
        (2, {"catchers": 3}, 0),
        (3, {"catchers": 3}, 1),
    ],
)
def test_only_a_joint_catch_pays(near, config, reward):
    env = make("joint_catch", obstacles=0, **config)
    env.reset(seed=0)
    env.prey.state.p_pos[:] = 0
    for index, predator in enumerate(env.predators):
        distance = 0.2 if index < near else 0.8
        predator.state.p_pos[:] = distance * math.cos(2 * index), distance * math.sin(2 * index)
    _, rewards, terminated, _, _ = env.step(dict.fromkeys(env.agents, 0))
    assert rewards == dict.fromkeys(env.possible_agents, reward)
    assert set(terminated.values()) == {reward == 1}


def test_the_prey_escapes_random_predators_but_not_a_chase():
    env, rng = make("joint_catch", continuous_actions=True), np.random.default_rng(0)

    def catches(policy):
        total = 0
        for seed in range(20):
            seen, _ = env.reset(seed=seed)
            while env.agents:
                seen, rewards, *_ = env.step(policy(seen))
                assert np.abs(env.positions).max() <= 1
            total += rewards["predator_0"]
        return total

    assert catches(lambda seen: random_actions(env, seen, rng)) <= 2
    assert catches(lambda seen: {agent: 9 * view[8:10] for agent, view in seen.items()}) >= 8


@pytest.mark.parametrize(
    ("robot", "partition"),
    [(robot, None) for robot in choices("multi_agent_mujoco", "robot")]
    + [("Ant", "2x4d"), ("Ant", "4x2"), ("HalfCheetah", "6x1")],
)
def test_each_agent_has_the_joints_that_the_library_gives_it(
    robot, partition, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)  # The library's own env leaves a log.
    env = make("multi_agent_mujoco", robot=robot, partition=partition)
    library = sys.modules["gymnasium_robotics"].mamujoco_v1
    original = library.parallel_env(robot, env.partition)
    env.new_seed, rng = lambda: 5, np.random.default_rng(0)
    (seen, _), _ = env.reset(), original.reset(seed=5)
    while env.agents and env.steps < 40:
        actions = random_actions(env, seen, rng)
        ours, theirs = env.step(actions), original.step(actions)
        assert env.state() == pytest.approx(original.state(), rel=1e-4, abs=1e-4)
        for agent, view in original.map_global_state_to_local_observations(env.state()).items():
            np.testing.assert_equal(ours[0][agent], view)
        assert ours[1] == pytest.approx(theirs[1])
        assert ours[2] == theirs[2]


def test_slimes_see_mirror_images_and_play_for_zero_sum():
    env = make("slime_volleyball", lives=2)
    rng, (seen, _) = np.random.default_rng(0), env.reset(seed=0)
    lost = {"left": 0, "right": 0}
    while env.agents:
        action = rng.integers(6)
        seen, rewards, terminated, truncated, _ = env.step({"left": action, "right": action})
        np.testing.assert_equal(seen["left"][:4], seen["right"][:4])
        np.testing.assert_equal(seen["left"][4:8], seen["right"][4:8] * (-1, 1, -1, 1))
        assert rewards["left"] == -rewards["right"]
        lost = {player: lost[player] + (rewards[player] < 0) for player in lost}
        if not rewards["left"]:
            np.testing.assert_allclose(seen["left"], env.game.agent_left.getObservation(), 1e-6)
    assert lost == {"left": 2 - env.game.agent_left.life, "right": 2 - env.game.agent_right.life}
    assert (max(lost.values()), terminated["left"], truncated["left"]) == (2, True, False)


def test_a_slime_step_repeats_its_action_and_the_serve_waits():
    single = make("slime_volleyball", serve_delay=4)
    repeated = make("slime_volleyball", serve_delay=4, action_repeat=4)
    (start, _), _ = single.reset(seed=0), repeated.reset(seed=0)
    for ball_is_still in (True, False):
        *_, (seen, *_) = (single.step({"left": 2, "right": 5}) for _ in range(4))
        np.testing.assert_equal(repeated.step({"left": 2, "right": 5})[0], seen)
        assert (seen["left"][5] == start["left"][5]) == ball_is_still


@pytest.mark.parametrize(("shaped", "paid"), [(True, [3, 3, 3, 5, 20]), (False, [20])])
def test_a_soup_pays_both_cooks(shaped, paid):
    env = make("overcooked", shaped_rewards=shaped)
    env.reset(seed=0)
    env.env._env_state.agent_pos[:] = (1, 1), (1, 3)
    onion, dish, serve = "<!>^!<", "v!>^" + "." * 30 + "!", "v>v!"
    rewards = []
    for key in onion * 3 + "v" + dish + serve:
        seen, reward, *_ = env.step({"cook_0": "^v<>!.".index(key), "cook_1": 5})
        assert reward["cook_0"] == reward["cook_1"]
        np.testing.assert_equal(seen["cook_0"][:13], seen["cook_1"][13:26])
        rewards.append(reward["cook_0"])
    assert [reward for reward in rewards if reward] == paid


@pytest.mark.parametrize("layout", choices("overcooked", "layout"))
def test_a_cook_sees_every_change_in_the_kitchen(layout):
    env, kitchens = make("overcooked", layout=layout), {}
    for seen, *_ in play(env, 0, 100):
        now = env.env._env_state
        parts = (now.agent_pos, now.agent_dir, now.agent_inv, now.object_type_map)
        kitchen = np.concatenate((*parts, now.object_state_map), axis=None).tolist()
        assert kitchens.setdefault(seen["cook_1"].tobytes(), kitchen) == kitchen
    assert len(kitchens) > 20


def test_skipping_idle_cooks_changes_nothing(monkeypatch):
    quick = list(play(make("overcooked"), 0, 300))
    monkeypatch.setitem(Overcooked.__init__.__globals__, "_skip_idle_cooks", lambda env: None)
    np.testing.assert_equal(list(play(make("overcooked"), 0, 300)), quick)
    assert any(step[1]["cook_0"] for step in quick)


def test_go_bigger_pays_a_teams_gain_and_masks_what_a_small_ball_cannot_do():
    env = make("go_bigger", action_repeat=2)
    seen, _ = env.reset(seed=0)
    start, total = env.game.player_manager.get_teams_score(), 0
    assert seen["team_1_player_0"]["action_mask"].all()
    for _ in range(10):
        seen, rewards, *_ = env.step(dict.fromkeys(env.agents, 1) | {"team_1_player_0": 9})
        assert rewards["team_1_player_0"] == rewards["team_1_player_1"]
        total += rewards["team_1_player_1"]
    assert total == pytest.approx((env.game.player_manager.get_teams_score()[1] - start[1]) / 1000)
    assert total < -5
    assert seen["team_1_player_0"]["action_mask"].tolist() == [1] * 9 + [0, 0]
    assert seen["team_1_player_1"]["action_mask"].all()


@pytest.mark.parametrize("match", choices("go_bigger", "match"))
def test_each_go_bigger_match_has_the_players_that_its_name_says(match):
    env = make("go_bigger", match=match, action_repeat=1)
    assert len(env.possible_agents) == int(match[1]) * int(match[3])
    assert_within_spaces(env, steps=1)


def test_a_go_bigger_player_sees_a_rival_only_within_its_view():
    env = make("go_bigger", match="t2p1")
    env.reset(seed=0)
    own, rival = env.game.player_manager.get_balls()
    own.position.update(10, 10)
    for x, offset in ((19, [0.5, 0]), (45, [0, 0])):
        rival.position.update(x, 10)
        slots = env._observe()["team_0_player_0"]["observation"][7:].reshape(-1, 5)
        assert slots[8, :2] == pytest.approx(offset)


def test_go_bigger_finds_the_collisions_of_the_librarys_exhaustive_search():
    env, count = make("go_bigger"), 0
    exhaustive = sys.modules["gobigger.utils"].create_collision_detection("exhaustive", border=None)
    for _ in play(env, 0, 10):
        moving = env.game.player_manager.get_balls()
        balls = moving + env.game.food_manager.get_balls()
        for ball in moving:
            ball.position.x += 2
        ours, theirs = (
            {one: [ball.ball_id for ball in hit] for one, hit in found.items() if hit}
            for found in (Collisions().solve(moving, balls), exhaustive.solve(moving, balls))
        )
        assert ours == theirs
        count += len(ours)
    assert count > 5


def test_smax_units_shoot_only_in_range_and_leave_when_they_die():
    env, left_early, shots = make("smax"), 0, 0
    for seen, rewards, terminated, truncated, _ in play(env, 0, 100):
        units = env.state().reshape(6, -1)
        assert seen.keys() == terminated.keys() == truncated.keys()
        assert rewards == dict.fromkeys(env.possible_agents, rewards["ally_0"])
        for agent, view in seen.items():
            health, *place = units[env.possible_agents.index(agent), :3]
            in_range = [
                health > 0 and enemy[0] > 0 and math.dist(place, enemy[1:3]) < 5 / 32
                for enemy in units[3:]
            ]
            assert view["action_mask"][5:].tolist() == in_range
            assert terminated[agent] == (health == 0) == (agent not in env.agents)
            shots += any(in_range)
            left_early += terminated[agent] and bool(env.agents)
    assert min(left_early, shots) > 2


def test_winning_a_smax_battle_terminates_it():
    env = make("smax")
    seen, _ = env.reset(seed=0)
    units = env.battle.state
    env.battle = env.battle.replace(
        state=units.replace(unit_health=units.unit_health.at[3:].set(0))
    )
    _, rewards, terminated, truncated, _ = env.step(dict.fromkeys(seen, 4))
    assert (list(rewards.values()), env.agents) == ([1, 1, 1], [])
    assert (set(terminated.values()), set(truncated.values())) == ({True}, {False})


def test_smax_refuses_a_forked_process(monkeypatch):
    make("smax")
    monkeypatch.setattr("os.getpid", lambda: 0)
    with pytest.raises(InputError, match="env_subprocesses"):
        make("smax")


def test_football_ends_with_a_goal_or_is_cut_off():
    env, right, shoot = make("football", checkpoint_rewards=True), 5, 12
    returns = []
    for seed in range(20):
        env.reset(seed=seed)
        returns.append(0)
        while env.agents:
            action = right if env.seen["ball"][0] < 0.72 else shoot
            _, rewards, terminated, _, _ = env.step(dict.fromkeys(env.agents, action))
            returns[-1] += rewards["player_2"]
        assert terminated["player_0"]
        if env.seen["score"] == [1, 0]:
            break
    assert returns.pop() == pytest.approx(2)
    assert all(0 <= missed <= 1 for missed in returns)

    env.reset(seed=0)
    env.game._env.config.game_duration = 2
    while env.agents:
        _, _, terminated, truncated, _ = env.step(dict.fromkeys(env.agents, 0))
    assert (terminated["player_0"], truncated["player_0"]) == (False, True)


@pytest.mark.parametrize("scenario", choices("football", "scenario"))
def test_each_footballer_has_an_agent_of_its_own(scenario):
    env = make("football", scenario=scenario)
    assert_within_spaces(env)
    assert env.state()[97:108].sum() == len(env.possible_agents)
