"""`procgen-kit grade`."""

import contextlib
import hashlib
import json
import re
import secrets
import signal
import sys
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from procgen_kit.cli import output
from procgen_kit.cli.destinations import check_file, make_writable
from procgen_kit.cli.launch import RayOptions
from procgen_kit.cli.train import train
from procgen_kit.errors import InputError, collecting_notices, located
from procgen_kit.evaluation.agent import usable_device
from procgen_kit.experiment.machine import this_machine
from procgen_kit.grading import bubblewrap, results, startup
from procgen_kit.grading.checkout import checked_out, find_tag
from procgen_kit.grading.commit_grade import CommitGrade
from procgen_kit.grading.compliance import begin_audit
from procgen_kit.grading.limits import Limits
from procgen_kit.grading.rules import Entry, Rules
from procgen_kit.grading.sandbox import Sandbox
from procgen_kit.layout import RECORD
from procgen_kit.runs.folder import Destination
from procgen_kit.runs.remote import is_uri

_TO_GO_ON = "Interrupted. To continue, run the same command again."
_LEVEL_SEED = ".level-seed"


def grade_file(
    file: Path, rules: Rules, where: Destination, json_file: Path | None, device: str | None = None
) -> int:
    """Train and score each game by the rules, print the grade, and return the exit status."""
    _check_destinations(where.local_dir, json_file)
    with collecting_notices() as notices:
        entry = Entry.of(file, rules, None)
    for text in notices:
        output.notice(text)
    if device:
        with located("--device"):
            usable_device(device)
        if hasattr(entry.trials(rules.games[:1])[0].config, "device"):
            entry = replace(entry, overrides=(*entry.overrides, f"config.device={device}"))
    refusals = startup.refusals(entry)
    games = [game for game in rules.games if game not in refusals]
    trials = entry.trials(games)
    begin_audit(folder := where.folder(trials[0]))
    runs = results.collect(folder, rules, refusals)
    if not all(run.is_finished for run in runs if run.game in games):
        where = replace(where, resume=any(folder.glob(f"*/{RECORD}")))
        if (status := train(trials, file, where, RayOptions(), concludes=False)) > 128:
            output.console.print(_TO_GO_ON)
            return status
        runs = results.collect(folder, rules, refusals)

    def announce(run: results.GradedRun) -> None:
        mean = f"{run.score['mean_return']:.2f}" if run.score else "failed"
        output.console.print(f"{run.game}, seed {run.seed}: {mean}")

    output.console.print(f"Rolling out {rules.episodes:,} episodes of each, on all levels.")
    machine = replace(this_machine(), gpus=0) if device == "cpu" else this_machine()
    with exiting_on_signals():
        results.score_all(runs, rules.episodes, machine, announce, device)
    summary = results.summarize(runs, rules) | {"tag": None, "commit": None}
    return _conclude(summary, folder, json_file)


def grade_tag(
    name: str,
    rules: Rules,
    limits: Limits,
    is_confined: bool,
    local_dir: str | None,
    json_file: Path | None,
) -> int:
    """Grade a tag of the current repository in the sandbox, and return the exit status."""
    _check_destinations(local_dir, json_file)
    repository, tag, commit = find_tag(Path.cwd(), name)
    parent = Path(local_dir or "~/ray_results").expanduser().resolve()
    if is_confined:
        bubblewrap.require()
        bubblewrap.check_hidden(parent)
    make_writable(parent, "--local-dir")
    facts = json.dumps([commit, asdict(replace(rules, episodes=0))])
    stem = re.sub(r"[^\w.-]+", "-", tag, flags=re.ASCII)[:40]
    folder = parent / f"{stem}-{rules.track}-{hashlib.sha256(facts.encode()).hexdigest()[:8]}"

    def log(text: str) -> None:
        print(text, end="", flush=True)

    with (
        exiting_on_signals(),
        located(tag),
        checked_out(repository, commit, limits, output.notice) as root,
    ):
        sandbox = Sandbox(root, limits, log, is_confined)
        grade = CommitGrade(sandbox, rules, _level_seed(parent), folder, lambda s: log(f"[{s}]\n"))
        summary = grade.run()
    return _conclude(summary | {"tag": name, "commit": commit}, folder, json_file)


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Turn SIGINT and SIGTERM into SystemExit, so that the block cleans up."""

    def stop(number: int, _: object) -> None:
        output.console.print(_TO_GO_ON)
        sys.exit(128 + number)

    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _level_seed(parent: Path) -> str:
    """Return the secret that gives every tag graded into this folder the same levels."""
    (file := parent / _LEVEL_SEED).touch(0o600)
    if not file.read_text():
        file.write_text(secrets.token_hex(16))
    return file.read_text().strip()


def _check_destinations(local_dir: str | None, json_file: Path | None) -> None:
    if local_dir and is_uri(local_dir):
        raise InputError("--local-dir: a grade needs a folder on this machine.")
    if json_file:
        check_file(json_file, "--json")


def _conclude(summary: dict[str, Any], folder: Path, json_file: Path | None) -> int:
    if json_file:
        json_file.write_text(json.dumps(summary, indent=2) + "\n")
    _show(summary)
    output.console.print(f"Results: {folder}")
    return int(bool(summary["failed"]))


def _show(summary: dict[str, Any]) -> None:
    keys = ("mean_return", "mean_return_standard_error", "normalized_return", "timesteps_total")
    games = summary["games"]
    rows = [[name, *map(game.get, keys), game["status"]] for name, game in games.items()]
    for name in summary["failed"]:
        output.error(f"{name} failed: {games[name]['error']}")
    output.table(["Game", "Return", "±", "Normalised", "Steps", "Status"], rows)
    if failed := summary["failed"]:
        output.console.print(
            f"No score: {len(failed)} of {len(games)} games failed ({', '.join(failed)})."
            " The same command resumes any that did not finish."
        )
    else:
        output.console.print(f"Score: {summary['score']:.4f} (mean normalised return)")
