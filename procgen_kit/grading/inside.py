"""The process that loads a submission's code, inside the sandbox: for start-up, or for a rollout.

The working folder is the checkout. Imports wait until run.sh's variables are set.
"""

import gc
import json
import os
import socket
import subprocess
import sys
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError, collecting_notices, describe, report
from procgen_kit.grading.protocol import Failure, Plan, RemoteReferee, Trained
from procgen_kit.runtime.settings import apply_ray_settings


def _source_run_sh(root: Path) -> Path:
    """Take on the variables that run.sh sets, and return its experiment file."""
    if not (root / "run.sh").is_file():
        raise InputError("the commit has no run.sh.")
    # The trap still speaks if the script ends by `exit`, as the 2020 kit's does.
    script = "trap 'export EXPERIMENT; env -0 >&3' EXIT; exec 3>&1 >&2; source ./run.sh"
    listing = subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, check=False).stdout
    for name, _, value in (os.fsdecode(pair).partition("=") for pair in listing.split(b"\0")[:-1]):
        os.environ[name] = value
    name = os.environ.get("EXPERIMENT", "")
    if not (root / name).is_file() or not (root / name).resolve().is_relative_to(root):
        raise InputError(f"run.sh's EXPERIMENT is '{name}', which is not a committed file.")
    return Path(name)


def _start_up(grader: RemoteReferee, file: Path, rules: Any) -> None:
    from procgen_kit.grading.rules import Entry
    from procgen_kit.grading.startup import refusals

    with collecting_notices() as notices:
        entry = Entry.of(file, rules, "a tag")
    for text in notices:
        print(f"Note: {text}")
    refused = refusals(entry)
    settings = {game: entry.settings([game]) for game in rules.games if game not in refused}
    grader.send(Plan(settings=settings, refusals=refused))


def _roll_out(grader: RemoteReferee, folder: Path, rules: Any) -> None:
    from procgen_kit import cpu
    from procgen_kit.grading.results import collect
    from procgen_kit.grading.scoring import play
    from procgen_kit.layout import POLICY

    (run,) = collect(folder, rules, {})
    if not (run.checkpoint and run.folder):
        raise InputError(run.error)
    cpu.configure(cpu.threads())
    digest = run.checkpoint.description.sha256[POLICY]
    seed, steps = run.seed or 0, run.steps or 0
    grader.send(Trained(run=run.folder.name, seed=seed, steps=steps, policy_sha256=digest))
    play(run.checkpoint, rules.episodes, grader)


def _main(descriptor: str, rules_json: str, folder: str = "") -> None:
    gc.set_threshold(50_000)
    grader = RemoteReferee(socket.socket(fileno=int(descriptor)))
    try:
        file = _source_run_sh(Path.cwd())
        apply_ray_settings()
        from procgen_kit.grading.rules import Rules
        from procgen_kit.plugins.registry import use_workspace

        use_workspace(Path.cwd())
        rules = Rules.from_flags(**json.loads(rules_json))
        if folder:
            _roll_out(grader, Path(folder), rules)
        else:
            _start_up(grader, file, rules)
    except InputError as error:
        grader.send(Failure(text=str(error)[:4000]))
    except Exception as error:
        print(report(error))
        grader.send(Failure(text=describe(error)[:4000]))


if __name__ == "__main__":
    _main(*sys.argv[1:])
