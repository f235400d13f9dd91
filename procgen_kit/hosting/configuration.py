"""Making a competition, or changing one, from the flags of `host`."""

import json
import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date, datetime, time
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError
from procgen_kit.grading import bubblewrap
from procgen_kit.grading.limits import Limits
from procgen_kit.grading.rules import Rules
from procgen_kit.hosting.competition import DATABASE, Competition, Settings, Status
from procgen_kit.hosting.publishing import publish
from procgen_kit.hosting.release_1 import is_shared_repository
from procgen_kit.hosting.repositories import make_repositories
from procgen_kit.hosting.roster import Entrant


def parse_deadline(text: str) -> float | None:
    """Read ISO 8601, in the host's time zone unless it has one. A date means that day's end."""
    if text == "none":
        return None
    try:
        if re.fullmatch(r"\d{4}-?\d\d-?\d\d", text):
            return datetime.combine(date.fromisoformat(text), time.max).timestamp()
        return datetime.fromisoformat(text).timestamp()
    except (ValueError, OverflowError):
        raise InputError(
            f"--deadline: should be like '2030-06-30 17:00', a date, or `none`, but is '{text}'."
        ) from None


def configure(
    root: Path,
    entrants: Sequence[Entrant] | None,
    rules: Mapping[str, Any],
    limits: Mapping[str, Any],
    others: Mapping[str, Any],
    regrade: bool = False,
) -> Competition:
    """Apply changes to the fields of `Rules`, of `Limits`, and of the rest of `Settings`."""
    root = root.expanduser().resolve()
    competition = Competition(root) if (root / DATABASE).exists() else None
    if not competition:
        _check_new(root, entrants)
    new = Settings(root.name, {}, {}, secrets.token_hex(16))
    before = competition.settings() if competition else new
    settings = replace(
        before,
        rules=json.loads(json.dumps(asdict(Rules.from_flags(**(before.rules | dict(rules)))))),
        limits=asdict(Limits(**(before.limits | dict(limits)))),
        **others,
    )
    if settings.is_confined:
        bubblewrap.require()
        bubblewrap.check_hidden(root)
    if competition:
        begun = (Status.running, Status.graded, Status.failed)
        has_begun = any(each.status in begun for each in competition.submissions())
        changed = [key for key, value in settings.rules.items() if before.rules[key] != value]
        if changed and has_begun and not regrade:
            raise InputError(
                f"submissions were graded under other rules ({', '.join(changed)})."
                " Add --regrade to change them and grade everything again."
            )
        competition.configure(settings, regrade or bool(changed))
    else:
        try:
            competition = Competition.create(root, settings)
        except OSError as error:
            raise InputError(f"cannot make a competition in {root}: {error.strerror}.") from None
    if entrants:
        competition.enrol(entrants)
    make_repositories(competition)
    publish(competition)
    return competition


def _check_new(root: Path, entrants: Sequence[Entrant] | None) -> None:
    if is_shared_repository(root):
        raise InputError(
            f"{root} is a git repository, but each entrant now has their own. Name a new folder:"
            " procgen-kit host FOLDER --roster roster.csv. `leaderboard` still shows its grades."
        )
    others = {path.name for path in root.glob("*") if path.suffix.lower() != ".csv"}
    if root.is_file() or others - {DATABASE.parent.name}:
        raise InputError(f"{root} holds other things. Name a new folder for the competition.")
    if not entrants:
        raise InputError("a new competition needs --roster FILE: a CSV with a column `name`.")
