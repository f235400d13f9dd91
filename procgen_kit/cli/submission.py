"""The entrant's commands: `validate`, `submit` and `status`."""

from procgen_kit.cli import output
from procgen_kit.errors import InputError, RunError, suggest
from procgen_kit.grading.sandbox import printable
from procgen_kit.plugins import workspace
from procgen_kit.submission.repository import TAG_PREFIX, Repository
from procgen_kit.submission.status import fetch_status


def validate() -> None:
    from procgen_kit.submission import checks  # It loads torch, which `status` has no need of.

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
    output.console.print("If a procgen-kit host grades it, follow it with: procgen-kit status")


def status(name: str | None, remote: str) -> None:
    """Show every submission, and the games or the log of the one named, or else of the latest."""
    report, unseen = fetch_status(Repository(workspace.root()), remote)
    if report is None:
        raise RunError(
            f"{remote} has no report yet. Its host writes one at each poll, if you are on the"
            " roster and it may push there."
        )
    rank = f"rank {report.rank} of {report.ranked}" if report.rank else "no score yet"
    output.console.print(printable(f"{report.title}: {report.entrant}, {rank}."))
    quota = report.daily_quota or "any number"
    output.console.print(
        printable(f"Deadline: {report.deadline or 'none'}. Submissions a day: {quota}.")
    )
    rows = [
        [each.tag, each.received, each.status, each.score and each.score.text(3), each.detail[:100]]
        for each in report.submissions
    ]
    rows += [[tag, None, "pushed", None, "the host has not seen it yet"] for tag in unseen]
    if rows:
        output.table(["Tag", "Received", "Status", "Score", "Detail"], rows)
    chosen = report.submissions[-1:]
    if name:
        tag = TAG_PREFIX + name.removeprefix(TAG_PREFIX)
        chosen = [each for each in report.submissions if each.tag == tag]
        if not chosen and tag not in unseen:
            known = [each.tag for each in report.submissions]
            raise InputError(f"{remote} has no tag '{tag}'.{suggest(tag, known)}")
    for each in chosen:
        if each.returns:
            games = [[game, interval.text(2)] for game, interval in each.returns.items()]
            output.table([printable(each.tag), "Return, with its 95% interval"], games)
        if each.log:
            output.console.print(printable(f"The end of the log of {each.tag}:\n{each.log}"))
