import shutil
from pathlib import Path

import pytest
from helpers import ROOT, kit, run, write
from typer.testing import CliRunner

from procgen_kit.cli.app import app
from procgen_kit.cli.init import init
from procgen_kit.cli.submission import submit
from procgen_kit.errors import InputError, RunError
from procgen_kit.submission.checks import validate
from procgen_kit.submission.secret_files import GITIGNORE_LINES, is_secret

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


def test_the_checkout_is_valid_but_still_on_the_starter(monkeypatch):
    monkeypatch.setenv("EXPERIMENT", BASELINE)
    monkeypatch.chdir(ROOT)
    result = CliRunner().invoke(app, ["validate"])
    assert result.exit_code == 0
    assert "still the short starter" in result.stderr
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
        (BASELINE, "lr: 5.0e-4", "policy_from: trained", "policy_from: by the rules a run starts"),
        (BASELINE, "lr: 5.0e-4", "encoder_from: trained", "encoder_from: by the rules"),
        (BASELINE, "  run: PPO", "  run: PPO\n  restore: trained", "restore: by the rules"),
        ("Dockerfile", None, "FROM python", "should make the user aicrowd"),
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


def test_validate_refuses_code_that_is_only_linked(mine, tmp_path):
    (mine / "envs").rename(tmp_path / "envs")
    (mine / "envs").symlink_to(tmp_path / "envs")
    (mine / "results").symlink_to(tmp_path / "gone")
    (problem,) = validate(mine).problems
    assert problem.startswith("envs: links to code outside")


def test_both_ignore_files_leave_out_secret_files(tmp_path):
    secret = [".env", "a/.env.local", "prod.env", ".aws/credentials", "a/id_rsa", "a/tls.key"]
    harmless = ["a/.env.example", "envs/env.py", "environment.yml", "id_rsa.pub"]
    git(tmp_path, "init")
    shutil.copy(ROOT / ".gitignore", tmp_path)
    assert git(tmp_path, "check-ignore", *secret, *harmless).split() == secret
    assert [name for name in secret + harmless if is_secret(Path(name))] == secret
    # Unlike git's, Docker's patterns match below the top only after "**/".
    at_any_depth = [f"!**/{n[1:]}" if n[0] == "!" else f"**/{n}" for n in GITIGNORE_LINES]
    assert "\n".join(at_any_depth) in (ROOT / ".dockerignore").read_text()


def test_a_secret_file_is_not_pushed_even_from_an_old_commit(mine, remote):
    write(mine / ".gitignore", "__pycache__/")
    write(mine / "my keys/.env", "MY_API_KEY=dummy")
    (problem,) = validate(mine).problems
    assert "my keys/.env: such a file holds credentials, and git would commit it" in problem

    git(mine, "add", ".")
    git(mine, "commit", "-m", "With a key")
    with pytest.raises(InputError, match=r"my keys/\.env"):
        submit("v1", "aicrowd")
    git(mine, "mv", "my keys/.env", "my keys/.env.example")
    git(mine, "commit", "-m", "Without it")
    with pytest.raises(InputError, match=r"from the history.*--path 'my keys/\.env'"):
        submit("v1", "aicrowd")
    assert git(remote, "for-each-ref") == git(mine, "tag") == ""


@pytest.mark.parametrize("existing", [None, "results/"])
def test_a_new_workspace_ignores_secret_files(workspace, existing):
    if existing:
        write(workspace / ".gitignore", existing)
    init(workspace)
    git(workspace, "init")
    ignored = [".env", ".venv/a", *(["results/a"] if existing else [])]
    assert git(workspace, "check-ignore", *ignored, ".env.example").split() == ignored
    assert "**/.env\n" in (workspace / ".dockerignore").read_text()


def test_invisible_characters_in_tags_end_in_no_traceback(mine, remote):
    with pytest.raises(InputError, match=r"NO-BREAK SPACE \(U\+00A0\)"):
        submit("v\u00a01", "aicrowd")
    git(mine, "tag", "submission-old\u00a0one\u2028")
    git(mine, "push", "aicrowd", "--tags")
    with pytest.raises(InputError, match="already submitted as submission-old\u00a0one\u2028"):
        submit("v1", "aicrowd")


def test_submodules_and_lfs_files_are_refused(mine, remote):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12345\n"
    write(mine / "data/table.bin", pointer)
    write(mine / "notes.txt", f"A pointer looks like this:\n{pointer}")
    (mine / "vendor").mkdir()
    git(mine, "update-index", "--add", "--cacheinfo", f"160000,{'1' * 40},vendor")
    git(mine, "add", "data", "notes.txt")
    git(mine, "commit", "-m", "More")
    with pytest.raises(InputError, match=r"(?s)vendor: is a submodule.*table\.bin: is in Git") as e:
        submit("v1", "aicrowd")
    assert "notes.txt" not in str(e.value)
    assert git(remote, "for-each-ref") == ""


def test_a_repository_of_another_user_is_named_as_such(mine, remote, monkeypatch):
    monkeypatch.setenv("GIT_TEST_ASSUME_DIFFERENT_OWNER", "1")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", "/dev/null")
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    with pytest.raises(InputError, match=r"belongs to another user.*safe\.directory '.*workspace'"):
        submit("v1", "aicrowd")
