"""The commands for grading, submitting and hosting. Each imports its work only when it runs."""

import enum
from pathlib import Path
from typing import Annotated, Any

import typer

from procgen_kit.cli import flags
from procgen_kit.errors import InputError


class Track(enum.StrEnum):
    sample_efficiency = "sample-efficiency"
    generalization = "generalization"


class DeviceType(enum.StrEnum):
    cpu = "cpu"
    cuda = "cuda"
    mps = "mps"


def _option(metavar: str, help: str, default: str | None = None, **keywords: Any) -> Any:
    shown = f"{help}  [default: {default}]" if default else help
    return typer.Option(metavar=metavar, help=shown, **keywords)


Tag = Annotated[str | None, _option("submission-NAME", "Instead of -f: this tag, by its run.sh.")]
Games = Annotated[list[str] | None, _option("NAME", "Repeat it for several.", "all 16")]
TrackOption = Annotated[
    Track | None, typer.Option(help="Train on all levels, or on 200.  [default: sample-efficiency]")
]
Budget = Annotated[float | None, _option("N", "Game steps for each game.", "8e6")]
TimeLimit = Annotated[float | None, _option("S", "Seconds to train each game.", "7200")]
Episodes = Annotated[int | None, _option("N", "Episodes that score each game.", "1000", min=1)]
GradeDevice = Annotated[
    DeviceType | None,
    typer.Option(help="Where the agents train and play.  [default: as in train and rollout]"),
]
StartupLimit = Annotated[float | None, _option("S", "Seconds to load a submission.", "300")]
RolloutLimit = Annotated[float | None, _option("S", "Seconds for each rollout.", "3600")]
MemoryLimit = Annotated[float | None, _option("GB", "A submission's memory.", "75% of it all")]
DiskLimit = Annotated[float | None, _option("GB", "A submission's files, per game.", "10")]
ProcessLimit = Annotated[int | None, _option("N", "A submission's processes and threads.", "4096")]
Confinement = Annotated[
    bool | None,
    typer.Option(
        "--sandbox/--no-sandbox",
        help="--no-sandbox runs submissions as you. Use it only for code that you trust.",
        show_default=False,
    ),
]
Folder = Annotated[Path, typer.Argument(help="The competition's folder.")]
EntrantName = Annotated[str, typer.Argument(help="A name on the roster.")]
TagName = Annotated[str, typer.Argument(help="A tag of theirs, or its number, as in '#12'.")]
Remote = Annotated[str, typer.Option(help="The git remote of your entry.")]


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _limits(*values: float | None) -> dict[str, Any]:
    names = ("startup", "rollout", "memory", "disk", "process")
    return _given(**dict(zip(names, values, strict=True)))


def grade(
    file: flags.OptionalFile = None,
    tag: Tag = None,
    games: Games = None,
    track: TrackOption = None,
    steps: Budget = None,
    time_limit: TimeLimit = None,
    episodes: Episodes = None,
    seeds: flags.Seeds = None,
    local_dir: flags.LocalDir = None,
    json_file: flags.JsonFile = None,
    no_mlflow: flags.NoMlflow = False,
    device: GradeDevice = None,
    startup_limit: StartupLimit = None,
    rollout_limit: RolloutLimit = None,
    memory_limit: MemoryLimit = None,
    disk_limit: DiskLimit = None,
    process_limit: ProcessLimit = None,
    sandbox: Confinement = None,
    resume: Annotated[bool, typer.Option("--resume", hidden=True)] = False,  # Always so.
) -> None:
    """Train and score an experiment on each game, under the competition's rules.

    The same command continues an interrupted grade. --tag runs that commit's code in a sandbox.
    """
    from procgen_kit.cli.grade import grade_file, grade_tag
    from procgen_kit.grading.limits import Limits
    from procgen_kit.grading.rules import Rules
    from procgen_kit.runs.folder import Destination

    chosen = _given(track=track and track.value, episodes=episodes, games=games, seeds=seeds)
    rules = Rules.from_flags(steps=steps, time_limit=time_limit, **chosen)
    limits = _limits(startup_limit, rollout_limit, memory_limit, disk_limit, process_limit)
    if tag and not file:
        if device:
            raise InputError("--device: is for -f. A tag trains as its own experiment file says.")
        is_confined = sandbox is not False
        raise typer.Exit(grade_tag(tag, rules, Limits(**limits), is_confined, local_dir, json_file))
    if tag or not file:
        raise InputError("give either -f FILE or --tag submission-NAME.")
    if limits or sandbox is not None:
        raise InputError(
            "the sandbox and its limits are for --tag. With -f, your code runs as you."
        )
    where = Destination(local_dir, mlflow=not no_mlflow)
    raise typer.Exit(grade_file(file, rules, where, json_file, device and device.value))


def validate() -> None:
    """Check this workspace against the competition's rules."""
    from procgen_kit.cli.submission import validate

    validate()


def submit(name: str, remote: Remote = "aicrowd") -> None:
    """Validate, tag this commit as submission-NAME, and push the tag with the branch."""
    from procgen_kit.cli.submission import submit

    submit(name, remote)


def status(
    name: Annotated[str | None, typer.Argument(help="A submission.  [default: the latest]")] = None,
    remote: Remote = "aicrowd",
) -> None:
    """Show your submissions' status and scores, and why one failed."""
    from procgen_kit.cli.submission import status

    status(name, remote)


def host(
    folder: Folder,
    roster: Annotated[Path | None, _option("FILE", "A CSV: name, repository, ssh key.")] = None,
    title: Annotated[
        str | None, _option("TEXT", "The page's heading.", "the folder's name")
    ] = None,
    deadline: Annotated[str | None, _option("TIME", "As in '2030-06-30 17:00'.", "none")] = None,
    daily_quota: Annotated[
        int | None, _option("N", "Submissions per entrant per day. 0 is any number.", "5", min=0)
    ] = None,
    games: Games = None,
    track: TrackOption = None,
    steps: Budget = None,
    time_limit: TimeLimit = None,
    episodes: Episodes = None,
    seeds: flags.Seeds = None,
    startup_limit: StartupLimit = None,
    rollout_limit: RolloutLimit = None,
    memory_limit: MemoryLimit = None,
    disk_limit: DiskLimit = None,
    process_limit: ProcessLimit = None,
    sandbox: Confinement = None,
    regrade: Annotated[bool, typer.Option("--regrade", help="Grade everything again.")] = False,
) -> None:
    """Make a competition, or change one. What you leave out keeps its value."""
    from procgen_kit.cli.competition import host

    rules = _given(games=games or None, track=track and track.value, steps=steps)
    rules |= _given(time_limit=time_limit, episodes=episodes, seeds=seeds or None)
    limits = _limits(startup_limit, rollout_limit, memory_limit, disk_limit, process_limit)
    others = _given(title=title, deadline=deadline, daily_quota=daily_quota, is_confined=sandbox)
    host(folder, roster, rules, limits, others, regrade)


def serve(
    folder: Folder,
    interval: Annotated[float, typer.Option(min=1, max=240, help="Seconds between polls.")] = 30,
) -> None:
    """Poll a competition's repositories and grade their new tags, until stopped."""
    from procgen_kit.cli.competition import serve

    serve(folder, interval)


def queue(
    folder: Folder,
    shows_all: Annotated[bool, typer.Option("--all", help="Also what has ended.")] = False,
) -> None:
    """Show what a competition is grading, and what is waiting."""
    from procgen_kit.cli.competition import queue

    queue(folder, shows_all)


def cancel(folder: Folder, entrant: EntrantName, tag: TagName) -> None:
    """Stop a submission, or take its score off the leaderboard."""
    from procgen_kit.cli.competition import cancel

    cancel(folder, entrant, tag)


def regrade(folder: Folder, entrant: EntrantName, tag: TagName) -> None:
    """Grade a submission afresh, even one that was refused or cancelled."""
    from procgen_kit.cli.competition import regrade

    regrade(folder, entrant, tag)


def leaderboard(
    folder: Folder,
    grade: Annotated[bool, typer.Option("--grade", help="First poll, and grade it all.")] = False,
) -> None:
    """Show a competition's standings, and write its page and CSV files."""
    from procgen_kit.cli.competition import leaderboard

    leaderboard(folder, grade)


COMMANDS = (grade, validate, submit, status, host, serve, queue, cancel, regrade, leaderboard)
