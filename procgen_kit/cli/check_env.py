"""`procgen-kit check-env`. The env plays in another process, so a hang or a crash is reported."""

from multiprocessing.connection import Connection
from typing import Any

from procgen_kit.cli import output
from procgen_kit.environments.forking import Child
from procgen_kit.environments.inspection import Inspection
from procgen_kit.errors import InputError, RunError, describe, located
from procgen_kit.experiment.yaml_text import parse_yaml
from procgen_kit.options import as_mapping
from procgen_kit.plugins.env_lookup import find_env

_SECONDS_TO_LOAD = 60


def check_env(name: str, config: str, timeout: float) -> None:
    with located("--config"):
        env_config = as_mapping(parse_yaml(config), "the value")
    child = Child(lambda pipe: _inspect(name, env_config, pipe))
    try:
        with located(name):
            warnings = _follow(child, timeout)
    finally:
        child.end(patiently=False)
    for warning in warnings:
        output.errors.print(f"Warning: {warning}", style="yellow")
    print(f"{name}: no fault found.")


def _follow(child: Child, timeout: float) -> list[str]:
    doing, seconds = "loading the env", max(timeout, _SECONDS_TO_LOAD)
    while child.pipe.poll(seconds):
        try:
            message = child.pipe.recv()
        except EOFError:
            raise InputError(f"{doing} ended its process ({child.end(patiently=True)}).") from None
        if isinstance(message, Exception):
            raise message
        if isinstance(message, list):
            return message
        doing, seconds = message, timeout
    raise InputError(
        f"{doing} hangs: it did not return within {seconds:g} s."
        " If it is only slow, raise --timeout."
    )


def _inspect(name: str, env_config: dict[str, Any], pipe: Connection) -> None:
    """Sends what it is about to do, and at last an error or a list of warnings."""
    try:
        plugin = find_env(name)
        options = plugin.options.parse(env_config, "--config")
        inspection = Inspection(lambda seeds: plugin.factory(options, seeds), pipe.send)
        inspection.run()
        pipe.send(inspection.warnings)
    except (InputError, RunError) as error:
        pipe.send(error)
    except Exception as error:
        pipe.send(InputError(describe(error)))
