"""An entrant's status, format 1, which the host pushes to their repository as `REFERENCE`."""

import json
from typing import NamedTuple

from pydantic import BaseModel

from procgen_kit.errors import InputError
from procgen_kit.submission.repository import TAG_PREFIX, Repository, parse_references

FORMAT_VERSION = 1
REFERENCE, FILE = "refs/competition/status", "status.json"


class Interval(NamedTuple):
    """A mean and the half-width of its 95% confidence interval, which one sample does not have."""

    mean: float
    margin: float | None

    @property
    def low(self) -> float:
        return self.mean - (self.margin or 0)

    @property
    def high(self) -> float:
        return self.mean + (self.margin or 0)

    def text(self, decimals: int) -> str:
        margin = "" if self.margin is None else f" ± {self.margin:.{decimals}f}"
        return f"{self.mean:z.{decimals}f}{margin}"


class SubmissionReport(BaseModel):
    tag: str
    commit: str
    received: str
    status: str
    detail: str
    score: Interval | None
    returns: dict[str, Interval]
    log: str
    """The end of its output, if it failed."""


class StatusReport(BaseModel):
    format_version: int = FORMAT_VERSION
    title: str
    entrant: str
    rank: int | None
    ranked: int
    deadline: str | None
    daily_quota: int
    submissions: list[SubmissionReport]


def fetch_status(repository: Repository, remote: str) -> tuple[StatusReport | None, list[str]]:
    """Return the host's report, if it has sent one, and the pushed tags that it has not seen."""
    if not repository.exists():
        raise InputError(f"{repository.root} is not a git repository.")
    repository.check_remote(remote)
    pattern = f"refs/tags/{TAG_PREFIX}*"
    there = parse_references(repository.output("ls-remote", "--", remote, pattern, REFERENCE))
    tags = [name.removeprefix("refs/tags/") for name in there if name != REFERENCE]
    tags = [tag for tag in tags if not tag.endswith("^{}")]
    if REFERENCE not in there:
        return None, tags
    repository.output("fetch", "--no-tags", "--", remote, f"+{REFERENCE}:{REFERENCE}")
    try:
        values = json.loads(repository.output("cat-file", "blob", f"{REFERENCE}:{FILE}"))
        if values["format_version"] > FORMAT_VERSION:
            raise InputError("the host's report has a newer format. Upgrade procgen-kit.")
        report = StatusReport.model_validate(values)
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{remote}'s {REFERENCE} is not a report of procgen-kit's.") from None
    return report, [tag for tag in tags if all(each.tag != tag for each in report.submissions)]
