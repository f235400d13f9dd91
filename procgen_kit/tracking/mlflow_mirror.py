"""The process that copies run folders into MLflow. `tracker.py` starts it and writes to its input.

Training only ever writes to its folder, so a slow or dead server cannot hold it up, and whatever
was missed is copied later. After a kill of the command, this process marks its runs as killed.
"""

import logging
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from procgen_kit.credentials import MASK, redact
from procgen_kit.tracking.messages import record_missing_clips, rounds

_SECONDS_BETWEEN_ROUNDS = 5
_SETTINGS = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0",  # The next round tries again.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "15",
}


def main(root: Path, lines: Iterable[str]) -> None:
    """Mirror the runs that `lines` describe, one JSON message each, until those end."""
    incoming = rounds(lines, _SECONDS_BETWEEN_ROUNDS)
    for name, value in _SETTINGS.items():  # MLflow reads some of them as it is imported.
        os.environ.setdefault(name, value)
    from procgen_kit.tracking.mlflow_runs import Mirror, MirroredRun

    launch_folder, mirror = Path.cwd(), Mirror(root)
    runs: dict[str, MirroredRun] = {}
    recorded: set[str] = set()
    pending: dict[str, MirroredRun] = {}
    warned_at = None
    for received, is_last in incoming:
        for message in received:
            if message["folder"] in runs:
                vars(runs[message["folder"]]).update(message)
            else:
                runs[message["folder"]] = MirroredRun(**message)
            pending[message["folder"]] = runs[message["folder"]]
        for run in runs.values():
            if is_last and run.status == "RUNNING":
                run.status = "KILLED"
        finished = {folder for folder, run in runs.items() if run.status == "FINISHED"}
        record_missing_clips([runs[folder] for folder in finished - recorded], launch_folder)
        recorded |= finished
        for run in list(pending.values()):
            try:
                mirror.sync(run)
            except Exception as error:
                if warned_at != is_last:
                    _warn(error, is_last)
                warned_at = is_last
                if "API request to" in str(error):  # No answer, so the others would wait in vain.
                    break
            else:
                if run.status != "RUNNING":
                    del pending[run.folder]


def _warn(error: Exception, is_last: bool) -> None:
    cause = str(error)
    # A library may quote the password apart from its URI, where `redact` cannot recognise it.
    if found := re.search(r"://[^:/]*:(.+)@", os.environ.get("MLFLOW_TRACKING_URI", "")):
        cause = cause.replace(found[1], MASK).replace(unquote(found[1]), MASK)
    cause = " ".join(redact(cause).split())[:300]
    advice = "Training goes on."
    if is_last:
        advice = "Once it can, or MLFLOW_TRACKING_URI is corrected, --resume sends the rest."
    print(f"Note: MLflow cannot be written to ({cause}). {advice}", file=sys.stderr)


if __name__ == "__main__":
    logging.disable()  # MLflow's own log lines may hold the tracking URI.
    main(Path(sys.argv[1]), sys.stdin)
