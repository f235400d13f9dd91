"""The contents of a report: one self-contained page, and its tables."""

import base64
import statistics
import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

import jinja2

from procgen_kit.checkpoints.pretrained import Card
from procgen_kit.credentials import redact
from procgen_kit.evaluation.clips import CLIP, record_clips
from procgen_kit.plugins import workspace
from procgen_kit.reports.comparison import MOST_COMPARED, Comparison
from procgen_kit.reports.files import ReportFiles, csv_bytes
from procgen_kit.reports.metrics import EVALUATION, TRAINING
from procgen_kit.reports.page_plots import plots
from procgen_kit.reports.runs import FINISHED, ReportedRun, one_per_folder
from procgen_kit.reports.statistics import AGGREGATES, RESAMPLES, Estimate

_MOST_CLIPS = 16
_PREFIXES = {"Normalised mean": "mean", "IQM": "iqm", "Optimality gap": "optimality_gap"}


def write_report(
    comparison: Comparison, out: Path, with_clips: bool, warn: Callable[[str], None]
) -> list[Path]:
    """Write the page to `out` and its tables and plots beside it. Return the files, page first."""
    pictures, runs = plots(comparison), _run_rows(comparison)
    tables = {".csv": _experiment_rows(comparison), "-runs.csv": runs}
    attachments = {ending: csv_bytes(rows) if rows else None for ending, rows in tables.items()}
    attachments |= {f"-{name}.png": picture for name, picture in pictures.items()}
    files = ReportFiles(out, {out.stem + end: data for end, data in attachments.items()}, "--out")
    clips, missing_clips = _clips(comparison) if with_clips else ({}, {})
    for title, cause in missing_clips.items():
        warn(f"No clip of {title}: {cause}")
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.filters.update(number=_number, base64=lambda data: base64.b64encode(data).decode())
    page = environment.get_template("page.html").render(
        comparison=comparison,
        aggregates=list(AGGREGATES),
        resamples=RESAMPLES,
        most_compared=MOST_COMPARED,
        most_clips=_MOST_CLIPS,
        pictures=pictures,
        runs=runs,
        distinct_runs=one_per_folder(comparison.runs),
        games=_game_rows(comparison),
        published=_published_rows(comparison),
        pretrained=_pretrained_cards(comparison),
        throughput=_throughput_rows(comparison),
        clips=clips,
        missing_clips=missing_clips,
        file_digests=files.digests,
        now=f"{datetime.now():%Y-%m-%d %H:%M}",
    )
    return files.write(page)


def _number(value: Any, decimals: int = 2) -> str:
    if isinstance(value, Estimate):
        interval = "" if value.low is None else f" [{value.low:.3f}, {value.high:.3f}]"
        return f"{value.value:.3f}{interval}"
    return "–" if value is None else f"{value:,.{decimals}f}"


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def _experiment_rows(comparison: Comparison) -> list[dict[str, Any]]:
    rows = []
    places = (
        (ranking, rank, experiment)
        for ranking, experiments in enumerate(comparison.rankings, 1)
        for rank, experiment in enumerate(experiments, 1)
    )
    for ranking, rank, experiment in places:
        runs, counted = (
            one_per_folder(experiment.runs),
            len(one_per_folder(experiment.counted_runs)),
        )
        row = {"experiment": experiment.title, "games": len(experiment.counted), "runs": counted}
        row["runs_not_counted"] = len(runs) - counted
        for name, prefix in _PREFIXES.items():
            values = experiment.aggregates.get(name, [None] * 3)
            row |= zip((prefix, f"{prefix}_low", f"{prefix}_high"), values, strict=True)
        row |= {"score_of_a_run": comparison.basis, "budget": experiment.budget}
        row |= {"ranking": ranking, "rank": rank} if counted else {"ranking": None, "rank": None}
        rows.append(row | {"env_faults": sum(run.env_faults or 0 for run in runs)})
    return rows


def _run_rows(comparison: Comparison) -> list[dict[str, Any]]:
    titles = {run.folder: each.title for each in comparison.experiments for run in each.runs}
    normalized: dict[str, list[Any]] = {}
    for run in comparison.runs:
        normalized.setdefault(run.folder, []).append(run.normalized(comparison.score(run)))
    return [
        {
            "experiment": titles.get(run.folder, run.name),
            "game": run.game,
            "seed": run.seed,
            "status": run.status,
            "timesteps_total": run.steps,
            "train_return": run.last(TRAINING),
            "test_return": run.last(EVALUATION),
            "graded_return": run.graded,
            "normalized_return": run.normalized(comparison.score(run)),
            "steps_per_second": run.steps_per_second,
            "remark": run.remark,
            "folder": run.folder,
            "env_faults": run.env_faults,
            "mean_normalized_return": (
                None if None in normalized[run.folder] else _mean(normalized[run.folder])
            ),
        }
        for run in sorted(comparison.runs, key=lambda run: run.status == FINISHED)
    ]


def _game_rows(comparison: Comparison) -> list[dict[str, Any]]:
    rows = []
    for game in comparison.games:
        for experiment in comparison.experiments:
            if runs := experiment.counted.get(game):
                scores: list[Any] = list(map(comparison.score, runs))
                rows.append(
                    {
                        "game": game,
                        "experiment": experiment.title,
                        "budget": experiment.budget,
                        "seeds": len(runs),
                        "steps": _mean([comparison.scored_steps(run) for run in runs]),
                        "score": _mean(scores),
                        "deviation": statistics.stdev(scores) if scores[1:] else None,
                        "normalized": runs[0].normalized(_mean(scores)),
                        "train": _mean([run.last(TRAINING) for run in runs]),
                        "test": _mean([run.last(EVALUATION) for run in runs]),
                        "gap": _mean([run.gap for run in runs]),
                    }
                )
    return rows


def _published_rows(comparison: Comparison) -> dict[tuple[str, str], dict[int, float]]:
    return {
        (run.game, label): values
        for run in sorted(comparison.runs, key=lambda run: run.game)
        if run.procgen
        for label, values in run.procgen.published().items()
    }


def _pretrained_cards(comparison: Comparison) -> list[Card]:
    settings = sorted({run.procgen for run in comparison.runs if run.procgen})
    return [card for each in settings if (card := each.pretrained())]


def _throughput_rows(comparison: Comparison) -> list[dict[str, Any]]:
    def share(runs: Sequence[ReportedRun], timer: str) -> float | None:
        part = sum(run.total(f"timers/{timer}_timer") for run in runs)
        return 100 * part / sum(run.total("time_this_iter_s") for run in runs) if part else None

    return [
        {
            "experiment": each.title,
            "speed": _mean([run.steps_per_second for run in each.runs]),
            "sampling": share(each.runs, "env_runner_sampling"),
            "learning": share(each.runs, "learner_update"),
        }
        for each in comparison.experiments
    ]


def _clips(comparison: Comparison) -> tuple[dict[str, bytes], dict[str, str]]:
    """Return a clip of each experiment's lowest seed on each game, and why any is missing."""
    from procgen_kit.checkpoints.search import valid_checkpoints
    from procgen_kit.layout import POLICY

    files: dict[str, Path] = {}
    jobs: list[tuple[Path, Path]] = []
    missing = {}
    with tempfile.TemporaryDirectory() as drafts:
        for experiment in comparison.experiments:
            games = Counter(run.folder for run in experiment.runs)
            runs = one_per_folder(experiment.runs)
            for run in sorted(runs, key=lambda run: (run.status != FINISHED, run.seed)):
                played = run.game if games[run.folder] == 1 else f"{games[run.folder]} games"
                title, folder = f"{played}: {experiment.title}", Path(run.folder)
                if title in files or len(files) == _MOST_CLIPS:
                    continue
                if run.source.storage:
                    missing[title] = "clips are recorded only from runs on disk."
                elif checkpoint := next(valid_checkpoints(folder, lambda _: None, POLICY), None):
                    files[title] = folder / CLIP
                    if not files[title].exists():
                        files[title] = Path(drafts, f"{len(jobs)}.mp4")
                        jobs.append((checkpoint.folder, files[title]))
        failures = record_clips(workspace.root(), jobs)
        missing = {title: cause for title, cause in missing.items() if title not in files}
        missing |= {title: redact(failures[f]) for title, f in files.items() if f in failures}
        return {title: f.read_bytes() for title, f in files.items() if f not in failures}, missing
