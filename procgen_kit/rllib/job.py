"""What a trial's processes are told. It is plain data, so that no plug-in is ever pickled."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit.environments import audit
from procgen_kit.experiment.trial import Trial, resolve_trial
from procgen_kit.plugins.registry import use_workspace
from procgen_kit.runtime.workers import shared_value


@dataclass(frozen=True)
class Job:
    name: str
    experiment: dict[str, Any]
    workspace: str
    folder: str = ""
    node: str = ""
    """The Ray node that holds `folder`."""
    threads: int = 1
    launch: str = ""
    """Names this command's interruption flag."""
    exploits_at: int | None = None
    """A trial that resumes at this iteration takes the state that another has left it."""

    @property
    def storage(self) -> str | None:
        """The URI that gets a copy. It may hold credentials, and Tune writes a job to the disk."""
        return shared_value(self.launch, self.folder)

    def trial(self) -> Trial:
        """Also makes the workspace importable in this process."""
        audit.join(Path(self.folder) if self.folder else None)
        use_workspace(Path(self.workspace))
        return resolve_trial(self.name, self.experiment)
