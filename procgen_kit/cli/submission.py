"""`procgen-kit validate` and `procgen-kit submit`."""

from procgen_kit.cli import output
from procgen_kit.errors import InputError
from procgen_kit.plugins import workspace
from procgen_kit.submission import checks
from procgen_kit.submission.repository import TAG_PREFIX, Repository


def validate() -> None:
    findings = checks.validate(workspace.root())
    for warning in findings.warnings:
        output.errors.print(f"Warning: {warning}", style="yellow")
    if findings.problems:
        raise InputError("\n  ".join(["this workspace cannot be submitted:", *findings.problems]))
    output.console.print(f"{workspace.root()} keeps the competition's rules.")


def submit(name: str, remote: str) -> None:
    if not name.removeprefix(TAG_PREFIX):
        raise InputError("give the submission a name, as in: procgen-kit submit v1")
    repository, tag = Repository(workspace.root()), TAG_PREFIX + name.removeprefix(TAG_PREFIX)
    branch = repository.check_submittable(tag, remote)
    validate()
    repository.tag_and_push(tag, branch, remote)
    output.console.print(f"Pushed {tag} and {branch.removeprefix('refs/heads/')} to {remote}.")
