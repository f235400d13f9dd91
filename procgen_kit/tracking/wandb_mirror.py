"""The process that copies run directories into Weights & Biases. `tracker.py` starts it.

Training only ever writes to its folder, so no failure of W&B can stop it or hold it up.
"""

import json
import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.credentials import MASK, redact
from procgen_kit.evaluation.clips import CLIP
from procgen_kit.layout import RESULTS
from procgen_kit.runs.result_files import readable_results
from procgen_kit.tracking.messages import numbers_in, record_missing_clips, rounds

_SECONDS_BETWEEN_ROUNDS, _SECONDS_BEFORE_A_RETRY = 5, 60
_STEPS, _ITERATION = "timesteps_total", "training_iteration"
_EXIT_CODES = {"FINISHED": 0, "FAILED": 1, "KILLED": 255}
_SETTINGS = {
    "silent": True,
    "console": "off",
    # These would describe this process, and not the training.
    "disable_git": True,
    "disable_code": True,
    "x_disable_meta": True,
    "x_save_requirements": False,
}


@dataclass
class WandbRun:
    """A run directory as the tracker describes it, and how much of it W&B has."""

    folder: str
    identity: str
    experiment: str
    name: str
    group: str
    parameters: dict[str, Any]
    workspace: str
    status: str = "RUNNING"
    checkpoint: str | None = None
    client: Any = None
    """The open `wandb.Run`."""
    sent: int = 0
    """The last iteration that W&B has."""
    has_news: bool = False
    offset: int = 0
    """How many bytes of result.json have been read."""
    last_line: bytes = b""

    def sync(self, root: Path, project: str) -> None:
        """Send whatever W&B lacks, and finish the W&B run if training has ended."""
        if not self.client:
            self._open(root, project)
        for result in self._new_results():
            if result[_ITERATION] > self.sent:
                self.client.log(numbers_in(result), step=result[_ITERATION])
                self.sent, self.has_news = result[_ITERATION], True
        if self.status != "RUNNING":
            self._finish(root)

    def _open(self, root: Path, project: str) -> None:
        import wandb

        entity, _, project = project.rpartition("/")
        client = wandb.init(
            entity=entity or None,
            project=project,
            dir=root,
            id=self.identity[:16],
            resume="allow",
            reinit="create_new",
            name=self.name,
            group=self.group,
            settings=wandb.Settings(**_SETTINGS),  # type: ignore[arg-type, unused-ignore]
        )
        config = {k: redact(v) if isinstance(v, str) else v for k, v in self.parameters.items()}
        client.config.update(config | {"experiment": self.experiment}, allow_val_change=True)
        client.define_metric("*", step_metric=_STEPS)
        self.sent, self.offset, self.last_line = client.step - 1, 0, b""
        if client.offline and (marker := self._offline_marker(root)).exists():
            self.sent = json.loads(marker.read_text())
        self.client = client

    def _new_results(self) -> list[dict[str, Any]]:
        if not (file := Path(self.folder, RESULTS)).exists():
            return []
        with file.open("rb") as stream:
            stream.seek(self.offset - len(self.last_line))
            if stream.read(len(self.last_line)) != self.last_line:  # A restart has cut it back.
                self.offset, self.last_line = stream.seek(0), b""
            lines = [line for line in stream if line.endswith(b"\n")]
        for line in lines:
            self.offset, self.last_line = self.offset + len(line), line
        return readable_results(b"".join(lines))

    def _finish(self, root: Path) -> None:
        import wandb

        if self.status == "FINISHED" and self.has_news:
            record_missing_clips([self], Path.cwd())
            if (clip := Path(self.folder, CLIP)).exists():
                self.client.log({"video": wandb.Video(str(clip), format="mp4")}, step=self.sent)
        client, self.client, is_offline = self.client, None, self.client.offline
        client.finish(_EXIT_CODES[self.status])
        if is_offline:
            self._offline_marker(root).write_text(str(self.sent))

    def _offline_marker(self, root: Path) -> Path:
        """Return the file that holds `sent` between launches, when there is no server to ask."""
        return root / "wandb" / f"logged-{self.identity[:16]}.txt"


def main(root: Path, project: str, lines: Iterable[str]) -> None:
    """Mirror the runs that `lines` describe, one JSON message each, until those end."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    runs: dict[str, WandbRun] = {}
    pending: dict[str, WandbRun] = {}
    retry_at = 0.0
    for messages, is_last in rounds(lines, _SECONDS_BETWEEN_ROUNDS):
        for message in messages:
            message.pop("tags", None)
            if (folder := message["folder"]) not in runs:
                runs[folder] = WandbRun(**message)
            vars(runs[folder]).update(message)
            pending[folder] = runs[folder]
        if not is_last and time.monotonic() < retry_at:
            continue
        for run in list(pending.values()):
            if is_last and run.status == "RUNNING":
                run.status = "KILLED"
            try:
                run.sync(root, project)
            except Exception as error:
                if is_last or not retry_at:
                    _warn(error, is_last)
                retry_at = time.monotonic() + _SECONDS_BEFORE_A_RETRY
                if not run.client:  # There is no connection, so the others would wait in vain.
                    break
            else:
                if run.status != "RUNNING":
                    del pending[run.folder]


def _warn(error: Exception, is_last: bool) -> None:
    cause = redact(str(error)).replace(os.environ.get("WANDB_API_KEY") or MASK, MASK)
    advice = "Once it can, --resume sends the rest." if is_last else "Training goes on."
    cause = " ".join(cause.split())[:300]
    print(f"Note: W&B cannot be written to ({cause}). {advice}", file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], sys.stdin)
