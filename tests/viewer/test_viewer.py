"""`watch` and `play`: sessions against a fake clock, the server, and the page in Chromium."""

import asyncio
import io
import json
import os
import shutil
import signal
import socket
import urllib.request
import webbrowser

import imageio_ffmpeg
import numpy as np
import pytest
import torch
from aiohttp import WSCloseCode, WSServerHandshakeError
from aiohttp.test_utils import TestClient, TestServer
from browser import chromium
from helpers import Loop, make_trial, write
from PIL import Image

from procgen_kit.checkpoints.checkpoint import Snapshot, write_checkpoint
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.cli import viewer as commands
from procgen_kit.datasets.minari_files import MinariFolder
from procgen_kit.evaluation.agent import Inspection
from procgen_kit.viewer.episode import Episode
from procgen_kit.viewer.keyboard import ACTIONS, Keyboard
from procgen_kit.viewer.pictures import from_png
from procgen_kit.viewer.playback import Playback
from procgen_kit.viewer.players import AgentPlayer, Player
from procgen_kit.viewer.saliency import saliency
from procgen_kit.viewer.server import Viewer
from procgen_kit.viewer.session import Session, Setup
from procgen_kit.viewer.view import View

HOSTILE = "<img src=x onerror=window.hacked=1>"
PROCGEN = "procgen_env_wrapper"
TINY = {"conv_filters": [[4, [8, 8], 8]], "post_fcnet_hiddens": [8]}


def checkpoint(folder, env=PROCGEN, run="PPO", name="test", seed=0, **config):
    model = TINY if "procgen" in env else {"fcnet_hiddens": [4]}
    config = {"horizon": 30, **config, "model": model | config.get("model", {})}
    trial = make_trial(env, run, **config)
    torch.manual_seed(seed)
    spaces = trial.make_env([0, 1])
    weights = trial.make_policy(spaces.observation_space, spaces.action_space).state_dict()
    folder.mkdir(parents=True, exist_ok=True)
    write_checkpoint(folder / "checkpoint_000001", name, trial.to_dict(), {}, Snapshot(weights, {}))
    return find_checkpoint(folder, print)


def agent(folder, *args, **config):
    return AgentPlayer(checkpoint(folder, *args, **config), {}, "cpu")


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """Two coinrun agents. The second has memory and reduced actions."""
    folder = tmp_path_factory.mktemp("agents")
    other = {"model": {"use_lstm": True, "lstm_cell_size": 4}}
    other["env_config"] = {"reduced_actions": True}
    return [agent(folder / "a", name=HOSTILE), agent(folder / "b", seed=1, **other)]


def session_of(*players, level=3, **options):
    return Session(Setup(list(players), players[0].games, level, **options))


def finish(session):
    while session.work():
        pass
    return session


def frames(episode):
    return [moment.frame for moment in episode.moments]


def actions(episode):
    return [int(moment.action[0]) for moment in episode.moments[:-1]]


def press(session, key, steps):
    session.hold([key])
    for _ in range(steps):
        session.advance()
    session.hold([])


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


def served(setup, test):
    async def main():
        viewer = Viewer(setup)
        async with TestClient(TestServer(viewer.app, host="127.0.0.1")) as client:
            await test(client, f"/{viewer.token}/", viewer)

    asyncio.run(main())


class Tab:
    async def open(self, client, root, tab=""):
        self.channel, self.state = await client.ws_connect(f"{root}socket?tab={tab}"), {}
        return await self.until("level")

    async def until(self, key):
        while key not in (message := await self.channel.receive_json(timeout=60)):
            self.state |= message
        self.state |= message
        return self

    async def do(self, command, **values):
        await self.channel.send_json({"do": command, **values})
        await self.until("obeyed")


def test_the_server_needs_its_token_host_and_origin(pair):
    async def test(client, root, viewer):
        for path in ("/", "/wrong/", "/wrong/main.js", "/wrong/socket", "/é/", root[:-2] + "/"):
            assert (await client.get(path)).status == 403
        for headers in ({"Host": "example.com"}, {"Host": "localhost.example"}, {"Origin": "null"}):
            assert (await client.get(root, headers=headers)).status == 403
        with pytest.raises(WSServerHandshakeError, match="403"):
            await client.ws_connect(f"{root}socket", origin="http://127.0.0.1:1")
        assert not viewer.sessions
        assert (await client.get(f"{root}..%2Fserver.py")).status == 404
        tunnel = {"Host": "localhost:9000", "Origin": "http://localhost:9000"}
        page = await client.get(root[:-1], headers=tunnel)
        assert "<title>" in await page.text()
        assert "default-src 'self'" in page.headers["Content-Security-Policy"]

    served(Setup(pair, ["coinrun"]), test)


def test_tabs_are_independent_and_a_reload_returns_to_its_place(pair):
    async def test(client, root, viewer):
        one = await Tab().open(client, root)
        await one.do("open", level=9)
        await one.do("seek", step=0)
        await one.do("step", by=1)
        twin = await Tab().open(client, root, one.state["tab"])
        assert (twin.state["level"], one.state["level"]) == (3, 9)
        await one.channel.close()
        again = await Tab().open(client, root, one.state["tab"])
        assert [again.state[key] for key in ("level", "cursor", "playing")] == [9, 1, False]
        assert again.state["series"][0]["start"] == 0
        stale, again = again, await Tab().open(client, root, f"{one.state['tab']}&again")
        assert again.state["level"] == 9
        async for _ in stale.channel:
            pass
        for _ in range(6):
            await (await Tab().open(client, root)).channel.close()
        await again.do("pause")
        assert len(viewer.sessions) == 2 + 4
        closing = asyncio.create_task(client.server.close())
        for tab in (again, twin):
            async for _ in tab.channel:
                pass
            assert tab.channel.close_code == WSCloseCode.GOING_AWAY
        await closing

    served(Setup(pair[:1], ["coinrun"], 3), test)


def test_a_whole_episode_downloads_as_mp4_and_gif(pair, tmp_path):
    async def test(client, root, viewer):
        tab = (await Tab().open(client, root)).state["tab"]
        mp4, gif = [await client.get(f"{root}video/{tab}/0.{each}") for each in ("mp4", "gif")]
        (tmp_path / "a.mp4").write_bytes(await mp4.read())
        assert imageio_ffmpeg.count_frames_and_secs(tmp_path / "a.mp4")[0] == 31
        image = Image.open(io.BytesIO(await gif.read()))
        first = from_png(viewer.sessions[tab].episodes[0].moments[0].frame)
        assert image.n_frames == 31
        enlarged = first.repeat(4, 0).repeat(4, 1).astype(int)
        assert np.abs(np.asarray(image.convert("RGB")) - enlarged).mean() < 4
        assert (await client.get(f"{root}video/{tab}/1.gif")).status == 404

    served(Setup(pair[:1], ["coinrun"], 3), test)


def test_the_command_leaves_a_busy_default_port_and_ends_on_ctrl_c(cli, monkeypatch, tmp_path):
    pages = []

    def visit(url):
        try:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            pages.append((url, opener.open(url, timeout=60).read()))
        finally:
            os.kill(os.getpid(), signal.SIGINT)

    monkeypatch.setattr(webbrowser, "open", visit)
    monkeypatch.setenv("DISPLAY", ":0")
    monkeypatch.delenv("SSH_CONNECTION", raising=False)
    checkpoint(tmp_path)
    rows = [{"level_seed": 5, "return": 1, "length": 2}]
    file = write(tmp_path / "a.json", json.dumps({"game": "coinrun", "episodes": rows}))
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        monkeypatch.setattr(commands, "DEFAULT_PORT", port)
        assert "already in use" in cli("play", "maze", "--port", port, status=2).stderr
        printed = cli("watch", tmp_path, tmp_path, "--evaluation", file).stdout
    ((url, page),) = pages
    assert url.startswith("http://127.0.0.1:")
    assert f":{port}/" not in url
    assert f"Open {url}\n" in printed
    assert b"<title>" in page


def test_bad_input_gets_one_line(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint(tmp_path / "coinrun")
    checkpoint(tmp_path / "hard", env_config={"distribution_mode": "hard"})
    checkpoint(tmp_path / "pole", "CartPole-v1")
    checkpoint(tmp_path / "blind", "bit_flip")
    (checkpoint(tmp_path / "damaged").folder / "policy.safetensors").write_bytes(b"x")
    rows = [{"level_seed": 5, "return": 1, "length": 2}]
    write(tmp_path / "maze.json", json.dumps({"game": "maze", "episodes": rows}))
    write(tmp_path / "list.json", "[]")
    session = session_of(Player.of_game("maze", {}), out=tmp_path / "mazes")
    press(session, "UP", 1)
    session.save(0)
    for command, cause in {
        "play coinrnu": "Did you mean 'coinrun'?",
        "play maze --level -1": "from 0 to 2147483646",
        "play maze --level 2147483647": "from 0 to 2147483646",
        "play maze --out coinrun": "not empty",
        "play miner --out mazes": "env_name maze, not miner",
        "play maze --config {explore:}": "only env_config",
        "watch nowhere": "no such folder",
        "watch damaged/checkpoint_000001": "policy.safetensors",
        "watch coinrun --device gpu9": "device 'gpu9'",
        "watch coinrun --game pong": "no game 'pong'",
        "watch coinrun pole": "different games",
        "watch coinrun hard": "easy and hard",
        "watch blind": "cannot render",
        "watch coinrun --evaluation maze.json": "is of maze",
        "watch coinrun --evaluation list.json": "rollout --json",
    }.items():
        (line,) = cli(*command.split(), "--port", 0, status=2).stderr.splitlines()
        assert cause in line


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_in_a_browser(pair, tmp_path):
    async def test(client, root, viewer):
        async with chromium(tmp_path) as page:
            await page.resize(1366, 768)
            await page.open(client.make_url(root))
            (session,) = viewer.sessions.values()
            await page.until("q('#position').value == '30 / 30'")
            assert await page.get("q('.name').textContent") == HOSTILE
            assert await page.get("q('.frame').width % 64") == 0
            assert await page.get("q('.action').textContent") == "←↓7%11%"

            await page.click("#timeline", 0.5)
            await page.until("q('#position').value == '15 / 30'")
            await page.key("ArrowLeft")
            await page.until("q('#position').value == '14 / 30'")
            await page.click("#saliency [value=policy]")
            await page.until("[...document.querySelectorAll('.heat')].every((it) => !it.hidden)")
            await page.key("m")

            await page.click(".control")
            await page.until("!q('#keys-card').hidden")
            await page.key("ArrowRight", ["keyDown"])
            await page.until("q('#pad [aria-pressed=true]').textContent == '→'")
            await page.until("q('#position').value == '30 / 30'")
            await page.key("ArrowRight", ["keyUp"])
            assert actions(session.episodes[0])[14:] == [ACTIONS.index("RIGHT")] * 16
            places = "[...q('#pad').children].map((it) => `${it.offsetLeft},${it.offsetTop}`)"
            assert len(set(await page.get(places))) == 10
            await page.click(".save")
            await page.until("q('.save').textContent == 'Saved'")
            await page.open(client.make_url(root))
            assert await page.get("q('.control').textContent") == "Hand back"

            await page.click("#level")
            await page.call("Input.insertText", text=HOSTILE)
            await page.click("#level-form button")
            await page.until("q('#toasts .error').textContent.includes('<img')")
            await page.get("q('#level-count').value = q('#level-count option').text = '2'")
            await page.click("#evaluate")
            await page.until("q('#worst').children.length == 2")
            await page.click("#worst button")
            await page.until("q('#level').value == '0'")

            (channel,) = viewer._sockets.values()
            await channel.close()
            while viewer._sockets.get(next(iter(viewer.sessions)), channel) is channel:
                await asyncio.sleep(0.05)
            await page.until("q('#connection').hidden")
            assert list(viewer.sessions.values()) == [session]

            await page.resize(375, 700, 2)
            await page.until("q('.frame').width == 160")
            assert await page.get("document.documentElement.scrollWidth") <= 375
            assert (await page.get("window.hacked"), page.errors) == (None, [])
            await client.server.close()
            await page.until("q('#connection').textContent.includes('stopped')")

    served(Setup(pair, ["coinrun"], 3, out=tmp_path / "out"), test)
