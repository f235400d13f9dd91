"""`procgen-kit grade`."""

import contextlib
import json
import signal
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any

from procgen_kit.cli import output
from procgen_kit.cli.destinations import check_file
from procgen_kit.cli.train import RayOptions, train
from procgen_kit.errors import InputError, collecting_notices, located
from procgen_kit.experiment.machine import this_machine
from procgen_kit.grading import results
from procgen_kit.grading.checkout import Checkout, checked_out
from procgen_kit.grading.compliance import begin_audit
from procgen_kit.grading.rules import TRAINING_LEVELS, Entry, Rules
from procgen_kit.grading.scoring import check_game
from procgen_kit.runs.folder import RECORD, Destination
from procgen_kit.runs.preflight import prepare
from procgen_kit.runs.storage import is_uri

_SECONDS_BESIDE_TRAINING = 600
_TO_GO_ON = "Interrupted. To continue, run the same command again."


def grade(
    file: Path | None, tag: str | None, rules: Rules, where: Destination, json_file: Path | None
) -> int:
    """Train and score each game by the rules, print the grade, and return the exit status."""
    if bool(file) == bool(tag):
        raise InputError("give either -f FILE or --tag submission-NAME.")
    if where.local_dir:
        if is_uri(where.local_dir):
            raise InputError("--local-dir: a grade needs a folder on this machine.")
        where = replace(where, local_dir=str(Path(where.local_dir).expanduser().absolute()))
    elif tag:
        where = replace(where, local_dir="~/ray_results")  # Not wherever the submission says.
    if json_file:
        check_file(json_file := json_file.absolute(), "--json")

    with contextlib.ExitStack() as stack:
        checkout = stack.enter_context(checked_out(Path.cwd(), tag, output.notice)) if tag else None
        file = checkout.experiment if checkout else file
        assert file
        with collecting_notices() as notices:
            entry = Entry.of(file, rules, checkout.commit if checkout else None)
        for text in notices:
            output.notice(text)
        refusals = _refusals(entry)
        games = [game for game in rules.games if game not in refusals]
        folder = where.folder(entry.trials(games[:1])[0])
        begin_audit(folder)
        runs, status = results.collect(folder, rules, refusals), 0
        if not all(run.is_finished for run in runs if run.game in games):
            resume = any(folder.glob(f"*/{RECORD}"))
            status = _train(entry, games, replace(where, resume=resume), checkout)
            if status > 128:
                output.console.print(_TO_GO_ON)
                return status
            runs = results.collect(folder, rules, refusals)
        if status == 2 and not any(run.checkpoint for run in runs):
            raise InputError(f"the run.sh of {tag} refused to train.")
        _roll_out(runs, rules.episodes)

    summary = results.summarize(runs, rules)
    summary |= {"tag": tag, "commit": checkout.commit if checkout else None}
    if json_file:
        json_file.write_text(json.dumps(summary, indent=2) + "\n")
    _show(summary)
    output.console.print(f"Results: {folder}")
    return int(bool(summary["failed"]))


def _refusals(entry: Entry) -> dict[str, str]:
    """Return the error of each game that cannot begin. If none can, raise the first."""
    refusals, machine = {}, this_machine()
    for game in entry.rules.games:
        try:
            with located(entry.file.name):
                trial = entry.trials([game])[0]
                check_game(trial, TRAINING_LEVELS[entry.rules.track], entry.rules.steps)
                prepare([trial], machine)
        except InputError as error:
            refusals[game] = str(error)
    if len(refusals) == len(entry.rules.games):
        raise InputError(next(iter(refusals.values())))
    return refusals


def _train(entry: Entry, games: list[str], where: Destination, checkout: Checkout | None) -> int:
    trials = entry.trials(games)
    if checkout is None:
        return train(trials, entry.file, where, RayOptions(), concludes=False)
    arguments = ["--local-dir", str(where.local_dir), "--experiment-name", entry.name]
    arguments += [word for setting in entry.settings(games) for word in ("--set", setting)]
    arguments += [word for seed in entry.rules.seeds for word in ("-s", str(seed))]
    arguments += ["--resume"] * where.resume
    seconds = len(trials) * (entry.rules.time_limit + _SECONDS_BESIDE_TRAINING)
    return checkout.train(
        arguments, seconds, {} if where.mlflow else {"PROCGEN_KIT_NO_MLFLOW": "1"}
    )


def _roll_out(runs: list[results.GradedRun], episodes: int) -> None:
    def stop(number: int, _: object) -> None:
        output.console.print(_TO_GO_ON)
        sys.exit(128 + number)

    def announce(run: results.GradedRun) -> None:
        mean = f"{run.score['mean_return']:.2f}" if run.score else "failed"
        output.console.print(f"{run.game}, seed {run.seed}: {mean}")

    output.console.print(f"Rolling out {episodes:,} episodes of each, on all levels.")
    with contextlib.ExitStack() as stack:
        for number in (signal.SIGINT, signal.SIGTERM):
            stack.callback(signal.signal, number, signal.signal(number, stop))
        results.score_all(runs, episodes, this_machine(), announce)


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
