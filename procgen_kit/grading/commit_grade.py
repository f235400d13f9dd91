"""Grading a commit. Its code runs only in the sandbox, and the games that score it run here."""

import contextlib
import json
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import imageio_ffmpeg
from PIL import Image

from procgen_kit.checkpoints.files import replace_text
from procgen_kit.errors import InputError
from procgen_kit.grading import protocol
from procgen_kit.grading.compliance import begin_audit
from procgen_kit.grading.referee import Referee
from procgen_kit.grading.results import GradedRun, summarize
from procgen_kit.grading.rules import Rules
from procgen_kit.grading.sandbox import LimitError, Sandbox, Stage, printable, tidy
from procgen_kit.grading.scoring import FORMAT_VERSION, score_of
from procgen_kit.layout import RECORD, SCORE
from procgen_kit.subprocesses import module_command

CLIPS = "clips"
NOT_TRAINED = "it was not trained, since"
_LONGEST_ERROR = 2000


@dataclass(frozen=True)
class CommitGrade:
    """Grades the sandbox's checkout into `folder`, and continues from what is there.

    The submission can write to `<folder>/<game>/` only, while it trains that game. Scores are kept
    in `<folder>/scores/`, and clips in `<folder>/clips/`.
    """

    sandbox: Sandbox
    rules: Rules
    level_seed: str
    folder: Path
    on_stage: Callable[[str], None]
    stops_at_a_failure: bool = False

    def run(self) -> dict[str, Any]:
        """Return the summary. Raises InputError if no game can begin."""
        runs = {game: self._stored_runs(game) for game in self.rules.games}
        due = [game for game, own in runs.items() if not all(run.score for run in own)]
        plan = self._start_up() if due else protocol.Plan(settings={}, refusals={})
        errors = {game: plan.refusals.get(game, "") for game in due if game not in plan.settings}
        stopped_by = next(iter(errors), None) if self.stops_at_a_failure else None
        for game in (game for game in due if game not in errors):
            if stopped_by:
                errors[game] = f"{NOT_TRAINED} {stopped_by} failed."
                continue
            try:
                self._train(game, plan.settings[game])
                for seed, run in zip(self._seeds, runs[game], strict=True):
                    if not run.score:
                        self._roll_out(game, seed)
            except (InputError, LimitError) as error:
                errors[game] = str(error)
                if self.stops_at_a_failure or isinstance(error, LimitError):
                    stopped_by = game
            runs[game] = self._stored_runs(game)
        for game, text in errors.items():
            for run in (run for run in runs[game] if not run.score):
                run.error = printable(text[:_LONGEST_ERROR]) or "it could not begin."
        return summarize([run for own in runs.values() for run in own], self.rules)

    @property
    def _seeds(self) -> Sequence[int | None]:
        return self.rules.seeds or [None]

    def _runs_folder(self, game: str) -> Path:
        return self.folder / game / self.folder.name

    def _score_file(self, game: str, seed: int | None) -> Path:
        return self.folder / "scores" / f"{game}{'' if seed is None else f'-{seed}'}.json"

    def _stored_runs(self, game: str) -> list[GradedRun]:
        runs = [GradedRun(game, seed) for seed in self._seeds]
        for run in runs:
            file = self._score_file(game, run.seed)
            stored = json.loads(file.read_bytes()) if file.exists() else {"returns": []}
            if stored.get("format_version", 0) > FORMAT_VERSION:
                raise InputError(f"{file} has a newer format. Upgrade procgen-kit to read it.")
            if len(stored["returns"]) == self.rules.episodes:
                run.seed, run.score = stored["seed"], stored
                run.folder = self._runs_folder(game) / stored["run"]
        return runs

    def _start_up(self) -> protocol.Plan:
        self.on_stage("start-up")
        try:
            with self._inside("start-up", self.rules) as (_, entrant):
                if not isinstance(plan := entrant.receive(), protocol.Plan):
                    raise InputError("its start-up sent the grader no plan.")
        except (InputError, LimitError) as error:
            raise InputError(printable(str(error)[:_LONGEST_ERROR])) from None
        return plan

    def _train(self, game: str, settings: Sequence[str]) -> None:
        self.on_stage(f"training {game}")
        runs = self._runs_folder(game)
        tidy(runs.parent)
        begin_audit(runs)
        command = ["bash", "./run.sh", "--train", "--local-dir", str(runs.parent)]
        command += ["--experiment-name", runs.name]
        command += [word for setting in settings for word in ("--set", setting)]
        command += [word for seed in self.rules.seeds for word in ("-s", str(seed))]
        command += ["--resume"] * any(runs.glob(f"*/{RECORD}"))
        seconds = len(self._seeds) * self.rules.time_limit + self.sandbox.limits.startup
        try:
            with self.sandbox.stage("training", command, seconds, [runs.parent]) as stage:
                status = stage.wait()
        finally:
            with contextlib.suppress(OSError):
                tidy(runs.parent)
        if status:
            raise InputError(f"run.sh --train ended with exit status {status}.")

    def _roll_out(self, game: str, seed: int | None) -> None:
        self.on_stage(f"rollout of {game}")
        runs = self._runs_folder(game)
        rules = replace(self.rules, games=(game,), seeds=() if seed is None else (seed,))
        referee = Referee(game, rules.episodes, self.level_seed, seed == self._seeds[0])
        with (
            contextlib.closing(referee),
            self._inside("rollout's start-up", rules, runs) as (stage, entrant),
        ):
            if not isinstance(trained := entrant.receive(), protocol.Trained):
                raise InputError("its rollout named no checkpoint.")
            while not referee.is_done:
                message = entrant.receive()
                if isinstance(message, protocol.Step) and not referee.has_begun:
                    stage.allow("rollout", self.sandbox.limits.rollout)
                    entrant.allow_silence(self.sandbox.limits.startup)
                entrant.answer(_answer(referee, message))
        if referee.clip:
            _write_clip(referee.clip, self.folder / CLIPS / f"{game}.mp4")
        score = score_of(referee, trained.policy_sha256, trained.steps)
        with contextlib.suppress(OSError):  # A copy for `report`, which grading never reads.
            tidy(runs.parent)
            replace_text(runs / trained.run / SCORE, json.dumps(score) + "\n")
        (file := self._score_file(game, seed)).parent.mkdir(exist_ok=True)
        replace_text(file, json.dumps(score | {"run": trained.run, "seed": trained.seed}) + "\n")

    @contextlib.contextmanager
    def _inside(
        self, name: str, rules: Rules, *runs: Path
    ) -> Iterator[tuple[Stage, protocol.GraderEnd]]:
        """Start `inside.py` in the sandbox, for start-up, or to roll out the run in `runs`."""
        ours, theirs = socket.socketpair()
        command = [*module_command("procgen_kit.grading.inside"), str(theirs.fileno())]
        command += [json.dumps(asdict(rules)), *map(str, runs)]
        seconds, readable = self.sandbox.limits.startup, [each.parent for each in runs]
        with (
            ours,
            theirs,
            self.sandbox.stage(name, command, seconds, (), readable, [theirs.fileno()]) as stage,
        ):
            theirs.close()
            try:
                yield stage, protocol.GraderEnd(ours)
            except TimeoutError:
                raise LimitError(f"its rollout made no move for {seconds:,.0f} s.") from None
            except (EOFError, ConnectionError):
                status = stage.wait()
                raise InputError(f"its process ended early, with exit status {status}.") from None


def _answer(referee: Referee, message: protocol.Message) -> Any:
    match message:
        case protocol.Make():
            return referee.make(message.task, message.settings)
        case protocol.Reset():
            return referee.reset(message.pool, message.rows)
        case protocol.Step():
            return referee.step(message.pool, message.rows, message.actions)
        case protocol.Close():
            return referee.close(message.pool)
    raise InputError("it sent the grader a message out of turn.")


def _write_clip(frames: Sequence[Any], file: Path) -> None:
    """Write an MP4, and one of its frames as a PNG of the same name."""
    file.parent.mkdir(exist_ok=True)
    Image.fromarray(frames[len(frames) // 2]).save(file.with_suffix(".png"))
    options = ["-vf", "scale=192:192:flags=neighbor", "-threads", "1"]
    writer = imageio_ffmpeg.write_frames(
        str(file), (64, 64), fps=15, ffmpeg_log_level="error", output_params=options
    )
    with contextlib.closing(writer):
        for frame in (None, *frames):
            writer.send(frame)
