"""Whether a workspace keeps the rules of the NeurIPS 2020 Procgen competition."""

import json
import os
import re
import shlex
import subprocess
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from procgen_kit.errors import InputError, located
from procgen_kit.experiment.machine import Machine, cpus_needed, gpus_needed
from procgen_kit.experiment.yaml_text import read_yaml
from procgen_kit.loading.trials import load_trials
from procgen_kit.plugins.workspace import PACKAGES
from procgen_kit.submission.repository import Repository
from procgen_kit.submission.secret_files import is_secret
from procgen_kit.training.preflight import prepare

CHALLENGE = "evaluations-api-neurips-2020-procgen"
STEPS, SECONDS, CPUS, FILE_BYTES = 8_000_000, 7200, 8, 30_000_000
_STARTER = "procgen-starter-example.yaml"
_OUTSIDE_EXPERIENCE = ("policy_from", "encoder_from", "input", "input_")


@dataclass
class Findings:
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def validate(root: Path) -> Findings:
    findings = Findings()
    checks: tuple[Callable[[Path, Findings], None], ...]
    checks = (_manifest, _experiment, _files, _secrets, _image, _requirements, _environment, _apt)
    for check in checks:
        try:
            check(root, findings)
        except InputError as error:
            findings.problems.append(str(error))
    return findings


def check_starts_from_nothing(experiment: Mapping[str, Any]) -> None:
    """Refuse an experiment, as `Trial.to_dict` gives it, that uses steps played outside its run."""
    config = experiment["config"]
    sources = {f"config.{key}": config.get(key) for key in _OUTSIDE_EXPERIENCE}
    for key, source in ({"restore": experiment.get("restore")} | sources).items():
        if source and source != "sampler":  # RLlib's name for an input that is the env itself.
            raise InputError(
                f"{key}: by the rules a run starts from nothing, with no trained weights and no"
                " recorded play. Remove it."
            )


def _lines(file: Path) -> list[str]:
    """Return a file's lines without comments and blank lines, and with continued lines joined."""
    if not file.is_file():
        return []
    text = re.sub(r"(?m)(^|[ \t])#.*", "", file.read_text("utf-8-sig", errors="replace"))
    return [line.strip() for line in text.replace("\\\n", " ").splitlines() if line.strip()]


def _manifest(root: Path, findings: Findings) -> None:
    try:
        manifest = json.loads((root / "aicrowd.json").read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"aicrowd.json: cannot be read: {error}") from None
    if not isinstance(manifest, dict):
        raise InputError("aicrowd.json: should be an object with keys.")
    authors, build = manifest.get("authors"), manifest.get("docker_build")
    has_authors = (
        isinstance(authors, list) and authors and all(a and isinstance(a, str) for a in authors)
    )
    needs = {
        f"challenge_id should be '{CHALLENGE}'": manifest.get("challenge_id") == CHALLENGE,
        f"grader_id should be '{CHALLENGE}'": manifest.get("grader_id") == CHALLENGE,
        "authors should list AIcrowd user names": has_authors,
        "description should be text": isinstance(manifest.get("description"), str),
        "docker_build should be true or false": isinstance(build, bool),
        "docker_build needs a Dockerfile, requirements.txt or environment.yml": not build
        or any(
            (root / name).is_file()
            for name in ("Dockerfile", "requirements.txt", "environment.yml")
        ),
    }
    findings.problems += [f"aicrowd.json: {need}." for need, is_met in needs.items() if not is_met]
    if authors == ["your-aicrowd-username"]:
        findings.warnings.append("aicrowd.json: authors is still the placeholder.")
    if build is False:
        findings.warnings.append(
            "aicrowd.json: without docker_build, this kit's packages are not installed."
        )


def _experiment(root: Path, findings: Findings) -> None:
    if not os.access(root / "run.sh", os.X_OK):
        raise InputError("run.sh: should exist and be executable. Try: chmod +x run.sh")
    # As the evaluator sees it: without this shell's own EXPERIMENT.
    command = [
        "bash",
        "-c",
        'unset EXPERIMENT; source ./run.sh >/dev/null; printf %s "$EXPERIMENT"',
    ]
    name = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False).stdout
    file = root / name
    if not file.is_file() or Path(name).is_absolute() or not file.resolve().is_relative_to(root):
        raise InputError(
            f"run.sh: EXPERIMENT is '{name}'. It should be a file's path within the workspace."
        )
    if file.resolve() not in map(Path.resolve, Repository(root).files()):
        raise InputError(f"{name}: git ignores it, so it would not be submitted.")
    if file.name == _STARTER:
        findings.warnings.append(
            "run.sh: EXPERIMENT is still the short starter. Set EXPERIMENT_DEFAULT to your file."
        )
    trial, *others = load_trials(file)
    with located(name):
        check_starts_from_nothing(trial.to_dict())
        prepare([trial], Machine(CPUS, 1))
    with closing(trial.make_env([0])) as env:
        is_scored = env.score_range is not None
    config, stop = trial.config, trial.stop
    workers = config.num_env_runners + (not trial.experiment.disable_evaluation_worker)
    needs = {
        "should hold one trial, not a sweep": not others,
        "env should be Procgen in easy mode, or a wrapper around it": is_scored
        and config.env_config.get("distribution_mode", "easy") == "easy",
        f"stop.timesteps_total should be given, and at most {STEPS:,}": stop.get(
            "timesteps_total", STEPS + 1
        )
        <= STEPS,
        f"stop.time_total_s should be at most {SECONDS}": stop.get("time_total_s", 0) <= SECONDS,
        f"the workers, with one for evaluation unless disable_evaluation_worker is set,"
        f" should number fewer than {CPUS}, not {workers}": workers < CPUS,
        f"the CPUs should sum to at most {CPUS}, not {cpus_needed(config):g}": cpus_needed(config)
        <= CPUS,
        f"the GPU shares should sum to at most 1, not {gpus_needed(config):g}": gpus_needed(config)
        <= 1 + 1e-9,
    }
    findings.problems += [f"{name}: {need}." for need, is_met in needs.items() if not is_met]


def _files(root: Path, findings: Findings) -> None:
    repository = Repository(root)
    for file in repository.files():
        if (size := file.stat().st_size) > FILE_BYTES:
            problem = f"is {size / 1e6:.0f} MB, and the evaluator removes files over 30 MB."
            findings.problems.append(f"{file.relative_to(root)}: {problem}")
    if repository.exists() and (head := repository.commit_of("HEAD")):
        findings.problems += repository.incomplete_parts(head)
    for link in (link.relative_to(root) for link in repository.outward_links()):
        if link.parts[0] in PACKAGES or link.suffix == ".py":
            problem = "links to code outside the workspace, which would not be submitted."
            findings.problems.append(f"{link}: {problem} Copy it in.")


def _secrets(root: Path, findings: Findings) -> None:
    if not (repository := Repository(root)).exists():
        return
    committed = repository.paths_in_history()
    present = {file.relative_to(root) for file in repository.files()}
    for path in sorted(filter(is_secret, committed | present)):
        remedy = (
            "a push sends every commit that ever held it. Remove it from the history, as with"
            f" `git filter-repo --invert-paths --path {shlex.quote(str(path))}`, and name"
            if path in committed
            else "git would commit it. Unstage it if it is staged, and name"
        )
        findings.problems.append(
            f"{path}: such a file holds credentials, and {remedy} it in .gitignore and"
            " .dockerignore."
        )


def _image(root: Path, findings: Findings) -> None:
    if (lines := _lines(root / "Dockerfile")) and not any("aicrowd" in line for line in lines):
        raise InputError("Dockerfile: should make the user aicrowd, for /home/aicrowd/run.sh.")


def _requirements(root: Path, findings: Findings) -> None:
    for line in _lines(root / "requirements.txt"):
        if "file://" in line:
            findings.warnings.append(
                f"requirements.txt: '{line}' is on this machine only. Give a git URL."
            )
        elif not line.startswith(("-", ".", "git+", "http")):
            try:
                Requirement(line.partition(" --")[0])
            except InvalidRequirement:
                findings.problems.append(f"requirements.txt: '{line}' is not a requirement.")


def _environment(root: Path, findings: Findings) -> None:
    if (root / "environment.yml").is_file():
        with located("environment.yml"):
            document = read_yaml(root / "environment.yml", [])
            if not isinstance(document, dict) or not isinstance(document.get("dependencies"), list):
                raise InputError("should list its packages under `dependencies`.")


def _apt(root: Path, findings: Findings) -> None:
    for line in _lines(root / "apt.txt"):
        if not re.fullmatch(r"[a-z0-9][a-z0-9+.-]+(:\w+)?(=[\w.+:~*-]+)?", line):
            findings.problems.append(f"apt.txt: '{line}' is not a package. Write one name a line.")
