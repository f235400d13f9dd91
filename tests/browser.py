"""Headless Chromium, driven through the DevTools protocol. It can resolve no host name."""

import asyncio
import base64
import contextlib
import itertools
import os
import re
import signal

import aiohttp

FLAGS = [
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--disable-extensions",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-first-run",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--remote-debugging-port=0",
    *["--no-sandbox"] * (os.geteuid() == 0),
]


class Page:
    def __init__(self, channel):
        self.channel, self.numbers, self.errors = channel, itertools.count(1), []

    async def call(self, method, **params):
        number = next(self.numbers)
        await self.channel.send_json({"id": number, "method": method, "params": params})
        while (reply := await self.channel.receive_json(timeout=120)).get("id") != number:
            if reply.get("method") in ("Runtime.exceptionThrown", "Log.entryAdded"):
                self.errors.append(reply["params"])
        assert "error" not in reply, reply
        return reply["result"]

    async def get(self, script):
        """Evaluate JavaScript, in which `q` is `document.querySelector`."""
        expression = f"{{ const q = (css) => document.querySelector(css); {script} }}"
        reply = await self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        return reply["result"].get("value")

    async def until(self, script):
        for _ in range(600):
            if value := await self.get(script):
                return value
            await asyncio.sleep(0.05)
        raise AssertionError(f"never true: {script}. {self.errors}")

    async def open(self, url):
        await self.get("window.isOld = true")
        await self.call("Page.navigate", url=str(url))
        await self.until("!window.isOld && q('.frame').naturalWidth")

    async def click(self, css, share=0.5):
        """Click with the mouse, this far along the element's width."""
        box = await self.until(
            f"q({css!r}).scrollIntoView({{block: 'nearest'}});"
            f"const box = q({css!r}).getBoundingClientRect(); box.width && box.toJSON()"
        )
        place = {"x": box["x"] + share * box["width"], "y": box["y"] + box["height"] / 2}
        for kind in ("mousePressed", "mouseReleased"):
            await self.call(
                "Input.dispatchMouseEvent", type=kind, button="left", clickCount=1, **place
            )

    async def key(self, key, kinds=("keyDown", "keyUp")):
        for kind in kinds:
            await self.call("Input.dispatchKeyEvent", type=kind, key=key)

    async def resize(self, width, height, scale=1):
        size = {"width": width, "height": height, "deviceScaleFactor": scale, "mobile": False}
        await self.call("Emulation.setDeviceMetricsOverride", **size)

    async def screenshot(self, file, **options):
        reply = await self.call("Page.captureScreenshot", **options)
        file.write_bytes(base64.b64decode(reply["data"]))


@contextlib.asynccontextmanager
async def chromium(folder):
    log = folder / "chromium.log"
    with log.open("w") as stream:
        process = await asyncio.create_subprocess_exec(
            *["chromium", *FLAGS, f"--user-data-dir={folder / 'profile'}", "about:blank"],
            stdout=stream,
            stderr=stream,
            start_new_session=True,
        )
    try:
        async with aiohttp.ClientSession() as client, asyncio.timeout(600):
            pages = []
            while not pages:
                assert process.returncode is None, log.read_text()
                await asyncio.sleep(0.1)
                if found := re.search(r"listening on ws://(127\.0\.0\.1:\d+)/", log.read_text()):
                    targets = await (await client.get(f"http://{found[1]}/json")).json()
                    pages = [each for each in targets if each["type"] == "page"]
            page = Page(await client.ws_connect(pages[0]["webSocketDebuggerUrl"], max_msg_size=0))
            await page.call("Runtime.enable")
            await page.call("Log.enable")
            await page.call("Emulation.setFocusEmulationEnabled", enabled=True)
            yield page
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()
