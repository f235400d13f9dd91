"""The web server: static files, a WebSocket for each tab, and video downloads."""

import asyncio
import contextlib
import re
import secrets
import signal
import socket
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from aiohttp import WSCloseCode, WSMsgType, web
from aiohttp.typedefs import Handler

from procgen_kit.evaluation.video import write_video
from procgen_kit.viewer.pictures import from_png
from procgen_kit.viewer.playback import Playback
from procgen_kit.viewer.session import Session, Setup

T = TypeVar("T")
STATIC = Path(__file__).parent / "static"
_LOOPBACK = re.compile(r"(localhost|127\.0\.0\.1|\[::1\])(:[0-9]+)?")
"""With any port, since an SSH tunnel may change it."""
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_CLOSED_TABS_KEPT = 4
"""A reload or a dropped tunnel returns to its session, unless so many have closed since."""


class Viewer:
    """The application. Every path begins with `token`."""

    def __init__(self, setup: Setup) -> None:
        self.token = secrets.token_hex(16)
        self.sessions: dict[str, Session] = {}
        self._setup = setup
        self._sockets: dict[str, web.WebSocketResponse] = {}
        # Envs and agents run on this one thread, since they share the global random generators.
        self._worker = ThreadPoolExecutor(1)
        self.app = web.Application(middlewares=[self._guard])
        self.app.router.add_get("/{token}", self._add_slash)
        self.app.router.add_get("/{token}/socket", self._connect)
        self.app.router.add_get(r"/{token}/video/{tab}/{panel:[01]}.{format:mp4|gif}", self._video)
        self.app.router.add_get(r"/{token}/{name:(\w+\.\w+)?}", self._file)
        self.app.on_response_prepare.append(self._add_headers)
        self.app.on_shutdown.append(self._disconnect)
        self.app.on_cleanup.append(self._close)

    async def serve(self, listener: socket.socket, on_ready: Callable[[], None]) -> None:
        """Serve until SIGINT or SIGTERM."""
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        runner = web.AppRunner(self.app, access_log=None, shutdown_timeout=2)
        await runner.setup()
        try:
            await web.SockSite(runner, listener).start()
            on_ready()
            await stop.wait()
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        host = request.headers.get("Host", "")
        if not _LOOPBACK.fullmatch(host):
            raise web.HTTPForbidden(text="Open this page as localhost or 127.0.0.1.")
        if request.headers.get("Origin", f"http://{host}") != f"http://{host}":
            raise web.HTTPForbidden(text="Requests from other sites are refused.")
        token = request.rel_url.raw_path.removeprefix("/").partition("/")[0]
        if not (token.isascii() and secrets.compare_digest(token, self.token)):
            raise web.HTTPForbidden(text="Open the whole URL that procgen-kit printed.")
        return await handler(request)

    async def _add_headers(self, request: web.Request, response: web.StreamResponse) -> None:
        response.headers.update(_HEADERS)

    async def _add_slash(self, request: web.Request) -> web.StreamResponse:
        raise web.HTTPFound(f"/{self.token}/")

    async def _file(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(STATIC / (request.match_info["name"] or "index.html"))

    async def _connect(self, request: web.Request) -> web.StreamResponse:
        channel = web.WebSocketResponse(heartbeat=20, timeout=1, compress=False)
        await channel.prepare(request)
        tab = request.query.get("tab", "")
        # A duplicated tab has the id of an open one. So has a page that reconnects, if its
        # tunnel broke without closing the old socket.
        if tab not in self.sessions or (tab in self._sockets and "again" not in request.query):
            tab = secrets.token_hex(8)
        stale, self._sockets[tab] = self._sockets.get(tab), channel
        try:
            if stale is not None:
                await stale.close()
            if session := self.sessions.get(tab):
                await self._run(session.hold, [])
                await self._run(session.pause)
            else:
                self.sessions[tab] = await self._run(Session, self._setup)
            commands: asyncio.Queue[str] = asyncio.Queue()
            pump = asyncio.create_task(self._pump(tab, channel, commands))
            try:
                async for message in channel:
                    if message.type == WSMsgType.TEXT:
                        commands.put_nowait(message.data)
            finally:
                pump.cancel()
        finally:
            if self._sockets.get(tab) is channel:
                self._release(tab)
        return channel

    async def _pump(
        self, tab: str, channel: web.WebSocketResponse, commands: asyncio.Queue[str]
    ) -> None:
        """Update a tab's session whenever a command arrives or a step is due."""
        playback, batch = Playback(self.sessions[tab]), list[str]()
        with contextlib.suppress(ConnectionError):
            await channel.send_json({"tab": tab})
            while True:
                batch += [commands.get_nowait() for _ in range(commands.qsize())]
                message, wait = await self._run(playback.update, batch)
                if message:
                    await channel.send_json(message)
                batch = []
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        batch = [await commands.get()]

    def _release(self, tab: str) -> None:
        """Keep a closed tab's session, and close the oldest of those that are kept."""
        del self._sockets[tab]
        if session := self.sessions.pop(tab, None):
            self.sessions[tab] = session
        closed = [each for each in self.sessions if each not in self._sockets]
        for old in closed[:-_CLOSED_TABS_KEPT]:
            self._worker.submit(self.sessions.pop(old).close)

    async def _video(self, request: web.Request) -> web.StreamResponse:
        session, suffix = self.sessions.get(request.match_info["tab"]), request.match_info["format"]
        if not session or (panel := int(request.match_info["panel"])) >= len(session.episodes):
            raise web.HTTPNotFound(text="There is no such episode.")
        episode = session.episodes[panel]

        def play_on() -> bool:
            if goes_on := not episode.ending and panel != session.human:
                episode.step()
            return goes_on

        while await self._run(lambda: episode in session.episodes and play_on()):
            pass
        frames = [moment.frame for moment in episode.moments]

        def encode() -> bytes:
            with tempfile.TemporaryDirectory() as folder:
                file = Path(folder, f"episode.{suffix}")
                write_video(file, map(from_png, frames), episode.player.frames_per_second)
                return file.read_bytes()

        kind = "image/gif" if suffix == "gif" else "video/mp4"
        return web.Response(body=await asyncio.to_thread(encode), content_type=kind)

    async def _run(self, function: Callable[..., T], *arguments: Any) -> T:
        return await asyncio.wrap_future(self._worker.submit(function, *arguments))

    async def _disconnect(self, app: web.Application) -> None:
        channels = list(self._sockets.values())
        await asyncio.gather(*(each.close(code=WSCloseCode.GOING_AWAY) for each in channels))

    async def _close(self, app: web.Application) -> None:
        for session in list(self.sessions.values()):
            await self._run(session.close)
        self._worker.shutdown()
