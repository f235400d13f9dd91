"""The commands `watch` and `play`, their server, and the page in Chromium."""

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
from aiohttp import WSCloseCode, WSServerHandshakeError
from aiohttp.test_utils import TestClient, TestServer
from browser import chromium
from helpers import write
from PIL import Image
from viewer_sessions import (
    HOSTILE,
    actions,
    checkpoint,
    press,
    session_of,
    two_agents,
)

from procgen_kit.cli import viewer as commands
from procgen_kit.viewer.keyboard import ACTIONS
from procgen_kit.viewer.pictures import from_png
from procgen_kit.viewer.players import Player
from procgen_kit.viewer.server import Viewer
from procgen_kit.viewer.session import Setup


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return two_agents(tmp_path_factory.mktemp("agents"))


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
