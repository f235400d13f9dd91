"""`procgen-kit kuberay`."""

from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from procgen_kit.credentials import redact
from procgen_kit.errors import InputError
from procgen_kit.experiment.yaml_text import dump_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins import workspace
from procgen_kit.runs.remote import is_uri
from procgen_kit.runtime.kuberay import IMAGE_HOME, ray_jobs


def print_ray_jobs(
    file: Path,
    overrides: Sequence[str],
    seeds: Sequence[int],
    image: str,
    upload_dir: str,
    pod_cpus: int | None,
) -> None:
    """Print the file's RayJobs as one stream of YAML documents."""
    trials = load_trials(file, overrides, seeds)
    if not is_uri(upload_dir):
        raise InputError(
            "--upload-dir: should be a URI, since a pod's own disk does not outlive it."
        )
    if file.exists() and not file.resolve().is_relative_to(workspace.root()):
        raise InputError(f"{file} is outside the workspace, so the image would not hold it.")
    inside = file.resolve().relative_to(workspace.root()) if file.exists() else file
    arguments = ["-f", str(PurePosixPath(IMAGE_HOME, inside)), "--upload-dir", upload_dir]
    arguments += [part for text in overrides for part in ("--set", text)]
    arguments += [part for seed in seeds for part in ("-s", str(seed))]
    if any(redact(text) != text for text in arguments):
        raise InputError(
            "a URI holds credentials, which the manifest would show. Leave them out, and give the"
            " pods a service account or a Secret instead."
        )
    print("---\n".join(map(dump_yaml, ray_jobs(trials, arguments, image, pod_cpus))), end="")
