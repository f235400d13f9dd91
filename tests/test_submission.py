import pytest
from helpers import ROOT, kit, run, write

from procgen_kit.cli.init import init
from procgen_kit.cli.submission import submit
from procgen_kit.errors import InputError, RunError
from procgen_kit.submission.checks import validate

STARTER, BASELINE = "experiments/procgen-starter-example.yaml", "experiments/impala-baseline.yaml"


def edit(file, old, new):
    text = file.read_text()
    assert old in text
    file.write_text(text.replace(old, new))


def git(folder, *arguments):
    return run(["git", *arguments], cwd=folder).stdout.strip()


@pytest.fixture
def mine(workspace):
    init(workspace)
    edit(workspace / "run.sh", STARTER, BASELINE)
    return workspace


def test_the_checkout_is_valid_but_still_on_the_starter():
    process = kit("validate", env={"EXPERIMENT": BASELINE})
    assert "still the short starter" in process.stderr
    assert (ROOT / "Dockerfile").read_text().endswith('ENTRYPOINT ["/home/aicrowd/run.sh"]\n')


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("aicrowd.json", '"grader_id": "e', '"grader_id": "x', "grader_id should be"),
        ("aicrowd.json", "true", "True", "cannot be read"),
        ("aicrowd.json", '["your-aicrowd-username"]', "[]", "authors should list"),
        ("run.sh", BASELINE, "experiments/gone.yaml", "EXPERIMENT is"),
        (BASELINE, "8000000", "8000001", "at most 8,000,000"),
        (BASELINE, "num_env_runners: 0", "num_env_runners: 7", "fewer than 8, not 8"),
        (
            BASELINE,
            "num_env_runners: 0",
            "num_env_runners: 2\n    num_gpus_per_worker: 0.1",
            "not 1.2",
        ),
        (BASELINE, "lr: 5.0e-4", "lr: {grid_search: [1, 2]}", "one trial"),
        (BASELINE, "gamma", "gama", "Did you mean"),
        ("Dockerfile", "COPY requirements.txt", "COPY gone.txt", "copies gone.txt"),
        ("requirements.txt", "torch==", "torch=", "not a requirement"),
        ("apt.txt", None, "git\r\nlibgl1 curl\r\n", "'libgl1 curl' is not a package"),
        ("environment.yml", None, "name: x", "dependencies"),
        pytest.param("weights.bin", None, "x" * 31_000_000, "is 31 MB", id="large"),
    ],
)
def test_validate_names_each_broken_rule(mine, file, old, new, message):
    edit(mine / file, old, new) if old else write(mine / file, new)
    (problem,) = validate(mine).problems
    assert message in problem


def test_seven_workers_are_allowed_without_the_evaluation_worker(mine):
    edit(mine / BASELINE, "num_env_runners: 0", "num_env_runners: 7")
    edit(mine / BASELINE, "  run: PPO", "  run: PPO\n  disable_evaluation_worker: true")
    assert validate(mine).problems == []


@pytest.fixture
def remote(mine, tmp_path):
    git(tmp_path, "init", "--bare", "remote.git")
    git(mine, "init", "--initial-branch", "work")
    git(mine, "config", "user.name", "A Competitor")
    git(mine, "config", "user.email", "competitor@example.com")
    git(mine, "remote", "add", "aicrowd", tmp_path / "remote.git")
    git(mine, "add", ".")
    git(mine, "commit", "-m", "Start")
    return tmp_path / "remote.git"


def test_submit_pushes_an_annotated_tag_with_the_branch_once(mine, remote):
    kit("submit", "v1", cwd=mine)
    assert git(remote, "cat-file", "-t", "submission-v1") == "tag"
    assert git(remote, "rev-parse", "work") == git(mine, "rev-parse", "HEAD")

    git(mine, "tag", "--delete", "submission-v1")  # The remote still knows.
    with pytest.raises(InputError, match="already submitted as submission-v1"):
        submit("v2", "aicrowd")
    write(mine / "notes.txt", "new")
    with pytest.raises(InputError, match=r"(?s)uncommitted.*notes\.txt"):
        submit("v2", "aicrowd")
    git(mine, "add", ".")
    git(mine, "commit", "-m", "More")
    with pytest.raises(InputError, match="submission-v1 exists"):
        submit("v1", "aicrowd")
    with pytest.raises(InputError, match="cannot be a tag"):
        submit("a b", "aicrowd")


def test_a_failed_push_leaves_no_tag(mine, remote):
    write(remote / "hooks/pre-receive", "#!/bin/sh\necho closed >&2; exit 1").chmod(0o755)
    with pytest.raises(RunError, match="closed"):
        submit("v1", "aicrowd")
    assert git(mine, "tag") == git(remote, "tag") == ""
