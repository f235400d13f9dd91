"""`procgen-kit watch` and `procgen-kit play`. Their work is imported only when they run."""

import errno
import os
import socket
import sys
import threading
import webbrowser
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from procgen_kit.cli import flags
from procgen_kit.errors import InputError, collecting_notices, located

if TYPE_CHECKING:
    from procgen_kit.viewer.session import Setup

DEFAULT_PORT = 8642
Level = Annotated[int | None, typer.Option(help="The first level.  [default: a random one]")]
Out = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="The data set to save to.  [default: data/GAME-played]"),
]
Port = Annotated[
    int | None,
    typer.Option(min=0, max=65535, help=f"[default: {DEFAULT_PORT}, or a free one if it is busy]"),
]
NoBrowser = Annotated[bool, typer.Option("--no-browser", help="Only print the page's URL.")]


def watch(
    agent: flags.CheckpointPath,
    other: Annotated[str | None, typer.Argument(help="A second agent, to show beside it.")] = None,
    best: flags.Best = False,
    level: Level = None,
    game: Annotated[
        str | None, typer.Option(metavar="NAME", help="The Procgen game.  [default: the agent's]")
    ] = None,
    evaluation: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="List the worst levels of this `rollout --json` file."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Decides the sampled actions.")] = 0,
    config: flags.RolloutConfig = "{}",
    device: Annotated[str, typer.Option(help="Where the agents run, such as cuda.")] = "cpu",
    out: Out = None,
    port: Port = None,
    no_browser: NoBrowser = False,
) -> None:
    """Watch an agent play in a local page, or two side by side."""
    with closing(_listen(port)) as listener:
        from procgen_kit.cli import output
        from procgen_kit.cli.choice import choose_checkpoint
        from procgen_kit.viewer.players import AgentPlayer, Player, common_games
        from procgen_kit.viewer.session import Setup
        from procgen_kit.viewer.worst_levels import read_scores

        changes, paths = _parse(config), [agent] if other is None else [agent, other]
        checkpoints = [choose_checkpoint(path, best=best) for path in paths]
        with collecting_notices() as notices:
            players: list[Player] = [AgentPlayer(each, changes, device) for each in checkpoints]
        for text in notices:
            output.notice(text)
        games = common_games(players, game)
        with located("--evaluation"):
            scores = read_scores(evaluation.expanduser(), games) if evaluation else []
        _serve(Setup(players, games, level, seed, _folder(out), scores), listener, no_browser)


def play(
    game: Annotated[str, typer.Argument(help="A Procgen game, such as coinrun.")],
    level: Level = None,
    config: Annotated[str, typer.Option(metavar="JSON", help="Changes to env_config.")] = "{}",
    out: Out = None,
    port: Port = None,
    no_browser: NoBrowser = False,
) -> None:
    """Play a game with the keyboard in a local page, and save episodes as a data set."""
    with closing(_listen(port)) as listener:
        from procgen_kit.options import as_mapping
        from procgen_kit.viewer.players import Player
        from procgen_kit.viewer.session import Setup

        changes = _parse(config)
        if changes.keys() - {"env_config"}:
            example = "{env_config: {distribution_mode: hard}}"
            raise InputError(f"--config: takes only env_config, as in '{example}'.")
        player = Player.of_game(game, as_mapping(changes.get("env_config"), "--config: env_config"))
        _serve(Setup([player], [game], level, out=_folder(out)), listener, no_browser)


def _parse(config: str) -> dict[str, Any]:
    from procgen_kit.experiment.yaml_text import parse_yaml
    from procgen_kit.options import as_mapping

    with located("--config"):
        return as_mapping(parse_yaml(config), "the value")


def _folder(out: Path | None) -> Path | None:
    return out.expanduser() if out else None


def _listen(port: int | None) -> socket.socket:
    """Bind to loopback. This comes first, so that a busy port is reported at once."""
    try:
        return socket.create_server(("127.0.0.1", DEFAULT_PORT if port is None else port))
    except OSError as error:
        if port is None and error.errno == errno.EADDRINUSE:
            return _listen(0)
        cause = os.strerror(error.errno or 0)
        raise InputError(f"--port: cannot listen on {port or DEFAULT_PORT}: {cause}.") from None


def _check(setup: "Setup") -> None:
    """Raise now what the page would meet later: a bad level or --out, or an env with no frames."""
    from procgen_kit.viewer.players import LAST_LEVEL
    from procgen_kit.viewer.session import Session

    first = setup.players[0]
    if setup.level is not None and not 0 <= setup.level <= LAST_LEVEL:
        raise InputError(f"--level: should be from 0 to {LAST_LEVEL}, but is {setup.level}.")
    if setup.level is not None and first.is_procgen and not first.has_levels:
        raise InputError("--level: exploration mode is one fixed level.")
    if setup.out or not first.agent:
        from procgen_kit.cli.destinations import make_writable
        from procgen_kit.viewer.saving import has_dataset

        with located("--out"):
            has_dataset(setup.dataset(setup.games[0]), first, setup.games[0])
        if setup.out:
            make_writable(setup.out.parent, "--out")
    Session(setup).close()


def _serve(setup: "Setup", listener: socket.socket, no_browser: bool) -> None:
    import asyncio

    from procgen_kit import cpu
    from procgen_kit.cli import output
    from procgen_kit.viewer.server import Viewer

    cpu.configure(min(cpu.threads(), 4))  # Batches of one gain nothing from more.
    _check(setup)
    viewer, port = Viewer(setup), listener.getsockname()[1]
    url = f"http://127.0.0.1:{port}/{viewer.token}/"

    def announce() -> None:
        output.console.print(f"Open {url}")
        output.console.print(f"From another machine, first: ssh -L {port}:127.0.0.1:{port} HOST")
        output.console.print("Ctrl-C stops the server.")
        # Without a display, `webbrowser` would start a text browser in this terminal.
        has_display = sys.platform != "linux" or os.environ.keys() & {"DISPLAY", "WAYLAND_DISPLAY"}
        if has_display and not no_browser and "SSH_CONNECTION" not in os.environ:
            threading.Thread(target=webbrowser.open, args=[url], daemon=True).start()

    asyncio.run(viewer.serve(listener, announce))
    output.console.print("Stopped.")
