"""`procgen-kit check`."""

import json
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.cli import output
from procgen_kit.errors import located
from procgen_kit.experiment.machine import this_machine
from procgen_kit.experiment.trial import Trial
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.copies import describe_copies
from procgen_kit.runs.restore import checkpoint_to_restore
from procgen_kit.training.preflight import prepare


def check(file: Path, overrides: Sequence[str], seeds: Sequence[int], as_json: bool) -> None:
    for text in describe_copies():
        output.notice(text)
    requested = load_trials(file, overrides, seeds)
    with located(file):
        trials = prepare(requested, this_machine(), with_update=True)
        for trial in trials:
            checkpoint_to_restore(trial, output.notice)
    if as_json:
        rows = [{"name": t.name, **t.to_dict(), "notices": t.notices} for t in trials]
        print(json.dumps(rows, indent=2))
        return
    print("---\n".join(dump_yaml({trial.name: trial.to_dict()}) for trial in trials), end="")
    show_notices(trials)
    output.errors.print(f"{file} is valid: {len(trials)} trial{'s' * (len(trials) > 1)}.")


def show_notices(trials: Sequence[Trial]) -> None:
    for text in dict.fromkeys(text for trial in trials for text in trial.notices):
        output.notice(text)
