"""The sessions of `watch` and `play`, against a fake clock."""

import json

import numpy as np
import pytest
import torch
from helpers import Loop, make_trial
from viewer_sessions import (
    PROCGEN,
    TINY,
    actions,
    agent,
    finish,
    frames,
    press,
    session_of,
    two_agents,
)

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.datasets.minari_files import MinariFolder
from procgen_kit.evaluation.agent import Inspection
from procgen_kit.viewer.episode import Episode
from procgen_kit.viewer.keyboard import ACTIONS, Keyboard
from procgen_kit.viewer.pictures import from_png
from procgen_kit.viewer.playback import Playback
from procgen_kit.viewer.players import AgentPlayer, Player
from procgen_kit.viewer.saliency import saliency
from procgen_kit.viewer.view import View


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return two_agents(tmp_path_factory.mktemp("agents"))


def test_the_page_shows_the_chosen_level_with_the_agents_own_pixels_and_outputs(pair):
    (episode,) = finish(session_of(pair[1], level=77)).episodes
    own = pair[1].agent.fork()
    env = own.make_env(1, num_levels=1, start_level=77)
    seen, _ = env.reset()
    assert (len(episode), episode.ending) == (30, "truncated")
    for moment in episode.moments[:-1]:
        assert np.array_equal(from_png(moment.frame), seen[0])
        assert moment.probabilities == own.inspect(seen).probabilities[0].tolist()
        assert moment.value == own.inspect(seen).values[0]
        own.act(seen)
        seen, *_ = env.step(moment.action)


def test_an_episode_depends_on_its_seed_and_not_on_what_plays_beside_it(pair):
    alone = finish(session_of(pair[0])).episodes[0]
    first, second = finish(session_of(*pair)).episodes
    assert (
        actions(first) == actions(alone) != actions(finish(session_of(pair[0], seed=1)).episodes[0])
    )
    assert first.moments[0].frame == second.moments[0].frame


def test_taking_over_branches_from_the_shown_step_and_the_agent_goes_on_afterwards(pair):
    session = finish(session_of(pair[1]))
    (episode,) = session.episodes
    before, names = frames(episode), pair[1].action_names
    session.seek(10)
    session.take_over(0)
    assert (session.is_playing, len(episode)) == (False, 30)  # Nothing is lost before a key.
    press(session, "RIGHT", 5)
    session.hand_back()
    finish(session)
    assert frames(episode)[:11] == before[:11]
    assert [names[each] for each in actions(episode)[10:15]] == ["RIGHT"] * 5
    assert [at for at, each in enumerate(episode.moments) if each.is_human] == [*range(10, 15)]
    # The same actions without any rewinding give the same frames and the same memory.
    straight = Episode(pair[1], "coinrun", 3, 0)
    for action in actions(episode):
        straight.step(action)
    assert frames(straight) == frames(episode) != before
    assert [each.value for each in straight.moments] == [each.value for each in episode.moments]


@pytest.mark.parametrize(
    ("presses", "names", "action"),
    [
        ([], ACTIONS, "NOOP"),
        ([["UP", "RIGHT"]], ACTIONS, "RIGHT+UP"),
        ([["RIGHT", "LEFT"]], ACTIONS, "LEFT"),
        ([["UP"], ["UP", "D"], ["UP"]], ACTIONS, "D"),
        ([["UP", "RIGHT"]], ["LEFT", "NOOP", "UP", "RIGHT"], "RIGHT"),
        ([["LEFT", "D"]], ["LEFT", "NOOP"], "LEFT"),
    ],
)
def test_keys_become_actions(presses, names, action):
    keyboard = Keyboard()
    for keys in presses:
        keyboard.hold(keys)
    assert names[keyboard.next_action(names)] == action
    keyboard.hold([])
    assert names[keyboard.next_action(names)] == "NOOP"


@pytest.mark.parametrize(("speed", "steps"), [(1, 15), (0.25, 3), (8, 120)])
def test_play_keeps_the_games_frame_rate(speed, steps):
    session, now = session_of(Player.of_game("maze", {})), [0.0]
    playback = Playback(session, lambda: now[0])
    assert playback.update([])[1] is None  # It waits for a key.
    commands = [json.dumps({"do": "set_speed", "speed": speed}), '{"do": "hold", "keys": ["Q"]}']
    while now[0] < 0.999:
        now[0] += playback.update(commands)[1]
        commands = []
    assert session.cursor == steps + (speed < 1)


def test_watching_catches_up_after_a_delay_and_stops_at_the_end(pair):
    session, now = session_of(pair[0]), [0.0]
    playback, cursors = Playback(session, lambda: now[0]), []
    for now[0] in np.arange(15) * 0.201:
        wait = playback.update([])[1]
        cursors.append(session.cursor)
    assert cursors == [*range(0, 30, 3), *[30] * 5]
    assert (session.is_playing, wait) == (False, None)


@pytest.mark.parametrize("run", ["BC", "DQfD"])
def test_saved_play_trains(run, tmp_path):
    played = []
    for level in (1, 2):  # The second session adds to the first one's data set.
        session = session_of(Player.of_game("coinrun", {}), level=level, out=tmp_path / "mine")
        press(session, "LEFT", 8)
        session.save(0)
        played.append(frames(session.episodes[0]))
    stored = list(MinariFolder(tmp_path / "mine/data").read([0, 1]))
    for episode, shown in zip(stored, played, strict=True):
        assert np.array_equal(episode.observations, list(map(from_png, shown)))
    config = {"model": TINY, "lr": 0.01, "train_batch_size": 8, "num_envs_per_env_runner": 1}
    config |= {
        "BC": {"updates_per_round": 30},
        "DQfD": {"pretraining_updates": 30, "hiddens": [8]},
    }[run]
    loop = Loop(make_trial(PROCGEN, run, input=str(tmp_path / "mine"), **config))
    loop.train()
    chosen, _ = loop.policy.act(torch.tensor(stored[0].observations), False)
    assert {ACTIONS[each] for each in chosen} == {"LEFT"}


def test_a_worst_level_opens_as_the_episode_that_was_scored(tmp_path):
    options = {"env_name": "starpilot"}
    session = session_of(agent(tmp_path, env_config=options, horizon=60))
    session.evaluate(5)
    worst = View(finish(session)).changes()["evaluation"]["worst"]
    returns = [each["returns"][0] for each in worst]
    assert sorted(each["level"] for each in worst) == [*range(5)]
    assert returns == sorted(returns)
    assert returns[0] < returns[-1]
    for score in (worst[0], worst[-1]):
        session.open(score["level"])
        (episode,) = finish(session).episodes
        assert ([episode.moments[-1].total], len(episode)) == (score["returns"], score["length"])


def test_saliency_is_where_the_output_looks():
    class Looking:
        def fork(self, repeats):
            return self

        def inspect(self, images):
            spots = images.astype(np.float32)
            return Inspection(action_parameters=spots[:, 12, 52], values=spots[:, 44, 4, 0])

    image = np.indices((64, 64, 3)).sum(0).astype(np.uint8) % 2 * 255
    for kind, cell in {"policy": (1, 6), "value": (5, 0)}.items():
        scores = saliency(Looking(), image, kind, 8)
        assert np.unravel_index(scores.argmax(), scores.shape) == cell


def test_what_does_not_apply_is_left_out(tmp_path):
    def shown(*args, **config):
        session = session_of(agent(tmp_path / args[1], *args, horizon=3, **config))
        session.set_saliency("policy")
        message = View(finish(session)).changes()
        (player,), (panel,) = message["setup"]["players"], message["panels"]
        assert panel["ending"] in ("truncated", "terminated")
        parts = panel | player | message["pictures"][0]
        parts["value"] = message["series"][0]["points"][0][0] is not None
        optional = {"probabilities", "actionValues", "value", "heat", "takesKeys"}
        return {key for key in optional if parts[key]}

    assert shown(PROCGEN, "DQN", hiddens=[4]) == {"actionValues", "value", "heat", "takesKeys"}
    assert shown("CartPole-v1", "PPO") == {"probabilities", "value"}
    assert shown("Pendulum-v1", "TD3") == set()
    assert shown("errands", "MAPPO") == set()


def test_another_game_keeps_the_agents_reduced_actions(tmp_path):
    player = agent(tmp_path, env_config={"env_name": "maze", "reduced_actions": True})
    assert player.action_names == ["LEFT", "DOWN", "NOOP", "UP", "RIGHT"]
    own, plain = (
        Episode(player, "bigfish", 0, 0),
        Episode(Player.of_game("bigfish", {}), "bigfish", 0, 0),
    )
    for _ in range(5):
        own.step(player.action_names.index("RIGHT"))
        plain.step(ACTIONS.index("RIGHT"))
    assert frames(own) == frames(plain)


def test_an_agent_of_several_games_plays_the_chosen_one(tmp_path):
    player = agent(tmp_path, env_config={"env_name": ["maze", "plunder"], "reduced_actions": True})
    assert player.action_names == ["LEFT", "DOWN", "NOOP", "UP", "RIGHT", "D"]
    session = session_of(player)
    for game in ("plunder", "maze"):
        session.open(3, game)
        plain = Episode(Player.of_game(game, {}), game, 3, 0)
        for action in actions(finish(session).episodes[0]):
            plain.step(ACTIONS.index(player.action_names[action]))
        assert frames(session.episodes[0]) == frames(plain)


def test_rllibs_own_agent_is_watched_with_the_actions_that_it_chooses(tmp_path):
    from procgen_kit.rllib.stock_algorithm import STEPS
    from procgen_kit.rllib.stock_rollout import local_runner

    trial = make_trial("CartPole-v1", "rllib/PPO", horizon=5, model={"fcnet_hiddens": [4]})
    weights = local_runner(trial).module.state_dict() | {STEPS: torch.tensor(0)}
    weights = {name: each.clone() for name, each in weights.items()}
    (bias,) = [each for name, each in weights.items() if name[:3] == "pi." and "bias" in name]
    bias.copy_(torch.tensor([-50, 50]))
    write_checkpoint(
        tmp_path / "checkpoint_000001", "a", trial.to_dict(), {}, Snapshot(weights, {})
    )
    session = session_of(AgentPlayer(find_checkpoint(tmp_path, print), {}, "cpu"))
    (episode,) = finish(session).episodes
    assert (actions(episode), episode.ending) == ([1] * 5, "truncated")
    assert View(session).changes()["panels"][0]["probabilities"] is None


def test_the_saliency_of_an_agent_with_memory_uses_the_memory_of_that_step(pair):
    moment = finish(session_of(pair[1])).episodes[0].moments[10]
    image, blank = moment.observation[0], pair[1].agent
    remembering = saliency(moment.agent, image, "value", 2)
    assert not np.allclose(remembering, saliency(blank, image, "value", 2), atol=0)
    assert np.array_equal(remembering, saliency(moment.agent, image, "value", 2))


def test_bad_commands_and_a_failing_env_are_reported_and_lose_nothing(pair, monkeypatch):
    session = session_of(pair[0])
    playback = Playback(session, lambda: 0)
    for command, cause in {
        '{"do": "open", "level": "2147483647"}': "from 0 to 2147483646",
        '{"do": "open", "level": "1.5"}': "whole number",
        '{"do": "open", "game": "pong"}': "no game 'pong'",
        '{"do": "set_speed", "speed": 0}': "speed: ",
        '{"do": "close"}': "no such command",
        "[": "no such command",
    }.items():
        (message,) = playback.update([command])[0]["messages"]
        assert cause in message["text"]
    assert session.level == 3
    monkeypatch.setattr(session.episodes[0]._env, "step", lambda *_: 1 / 0)
    message, _ = playback.update([])
    assert "ZeroDivisionError" in message["messages"][0]["text"]
    assert (message["panels"][0]["ending"], playback.update([])) == ("failed", ({}, None))
