"""Whether a run kept the rules, judged by the audit of what its games did."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.checkpoints.files import replace_text
from procgen_kit.checkpoints.search import valid_checkpoints
from procgen_kit.environments.audit import FORMAT_VERSION, MARKER, Audit
from procgen_kit.errors import InputError
from procgen_kit.evaluation.backend import backend_of
from procgen_kit.experiment.stop import INTERRUPTED, reached
from procgen_kit.grading.rules import TRAINING_LEVELS, Rules, check_pool
from procgen_kit.layout import ERROR, POLICY, RECORD
from procgen_kit.plugins.algorithm_lookup import find_algorithm
from procgen_kit.runs.folder import RunFolder
from procgen_kit.submission.checks import check_starts_from_nothing

_UNAUDITED = (
    "its training was not seen by the audit, so the rules on steps and levels cannot be checked."
    " It must train from nothing, on this machine, with this procgen-kit and its Procgen."
)


def begin_audit(parent: Path) -> None:
    """Have the runs in a grade's folder audited. Any that are there already are release 1's."""
    if (parent / MARKER).exists():
        return
    earlier = sorted(file.parent.name for file in parent.glob(f"*/{RECORD}"))
    marker = {"format_version": FORMAT_VERSION, "earlier_runs": earlier}
    try:
        parent.mkdir(parents=True, exist_ok=True)
        replace_text(parent / MARKER, json.dumps(marker) + "\n")
    except OSError as error:
        raise InputError(
            f"results cannot be written to {parent}: {error.strerror}."
            " Choose another folder with --local-dir."
        ) from None


def is_finished(run: RunFolder) -> bool:
    """Return whether the newest checkpoint ended the training. result.json may lack its line."""
    newest = next(valid_checkpoints(run.path, lambda _: None, POLICY), None)
    result = newest.description.result if newest else {}
    has_stopped = result.get("stop_reason") not in (None, INTERRUPTED)
    return has_stopped or reached(run.record["requested"]["stop"], result) is not None


def checkpoint_to_score(run: RunFolder, game: str, rules: Rules) -> tuple[Checkpoint, int]:
    """Return the newest checkpoint within the budget, and the game steps that led to it.

    Raises InputError, which names the rule, if the run broke one or did not finish.
    """
    audit = Audit.read(run.path)
    _check_experiment(run.record["requested"], rules)
    for task, settings in audit.pools:
        check_pool(task, settings, game, TRAINING_LEVELS[rules.track])
    if not is_finished(run):
        error = run.path / ERROR
        cause = error.read_text(errors="replace").strip() if error.exists() else ""
        raise InputError(cause or "its training did not finish.")

    spent = []
    for checkpoint in valid_checkpoints(run.path, lambda _: None, POLICY):
        _check_is_audited(run.path, audit, checkpoint)
        spent.append(_steps(audit, checkpoint))
        if spent[-1] <= rules.steps:
            return checkpoint, spent[-1]
    raise InputError(
        f"it took {spent[0]:,} game steps, and has no checkpoint within the budget of"
        f" {rules.steps:,}. Every step counts, even while an env is built or evaluated."
    )


def _check_experiment(experiment: Mapping[str, Any], rules: Rules) -> None:
    """Check what was really launched, to which a tag's run.sh may have added its own settings."""
    check_starts_from_nothing(experiment)
    if experiment.get("scheduler"):
        raise InputError("it ran under a scheduler, but by the rules each run trains alone.")
    for key, budget in (("timesteps_total", rules.steps), ("time_total_s", rules.time_limit)):
        if (own := experiment["stop"].get(key, math.inf)) > budget:
            raise InputError(f"it ran with stop.{key} of {own:,}, over the budget of {budget:,}.")


def _check_is_audited(run: Path, audit: Audit, checkpoint: Checkpoint) -> None:
    marker = json.loads((run.parent / MARKER).read_bytes())
    if marker["format_version"] > FORMAT_VERSION:
        raise InputError(f"{run.parent} has a newer format. Upgrade procgen-kit to read it.")
    if run.name in marker["earlier_runs"]:
        return
    began_afresh = bool(audit.starts) and audit.starts[0][1] is None
    # Not an exact match: the trainer also counts a step that fails, and a power cut loses spans.
    counted = checkpoint.description.result["timesteps_total"]
    if not began_afresh or audit.total_steps < counted / 2:
        raise InputError(_UNAUDITED)


def _steps(audit: Audit, checkpoint: Checkpoint) -> int:
    """Return the game steps behind a checkpoint, but for those that never reached the learner."""
    description = checkpoint.description
    config, played = description.experiment["config"], audit.steps_behind(description.created)
    undelivered = 0
    if runners := config["num_env_runners"]:
        # A remote runner that was lost took a batch with it. RLlib's own may all be ahead by one.
        backend = backend_of(find_algorithm(description.experiment["run"]))
        delivering = 0 if backend.overshoots_budget else runners
        undelivered = max(0, len(played) - delivering) * config["train_batch_size"]
    return int(max(description.result["timesteps_total"], sum(played) - undelivered))
