"""The guards, tried with harmless probes on this test's own files and loopback server."""

import json
import os
import socket
import sys
import uuid
from pathlib import Path

import psutil
import pytest
from helpers import run, write
from sandboxes import needs_bubblewrap

from procgen_kit.checkpoints import pretrained
from procgen_kit.errors import InputError
from procgen_kit.grading import bubblewrap, commit_grade, protocol
from procgen_kit.grading.checkout import checked_out, find_tag
from procgen_kit.grading.limits import Limits
from procgen_kit.grading.sandbox import LimitError, Sandbox, tidy

PROBE = """
import json, os, socket, sys
secret, rival, output, readable, port = sys.argv[1:]
def works(action):
    try:
        action()
    except OSError:
        return False
    return True
own = socket.create_server(("127.0.0.1", 0))
print(json.dumps({
    "reads a variable": "DUMMY_HOST_TOKEN" in os.environ,
    "reads a file": works(lambda: open(secret).read()),
    "writes a file": works(lambda: open(rival, "w").close()),
    "writes what it may only read": works(lambda: open(readable + "/new", "w").close()),
    "reaches the host": works(lambda: socket.create_connection(("127.0.0.1", int(port)), 5)),
    "sees the host's processes": sum(name.isdigit() for name in os.listdir("/proc")) > 2,
    "writes its output": works(lambda: open(output + "/new", "w").close()),
    "reads its checkout": works(lambda: open("own.txt").read()),
    "reaches its own loopback": works(lambda: socket.create_connection(own.getsockname(), 5)),
}))
"""
AGENT = """
import json, socket, sys, time
behaviour, descriptor, rules, *runs = sys.argv[1:]
grader = socket.socket(fileno=int(descriptor))
def send(kind, **values):
    grader.sendall(json.dumps({"kind": kind, **values}).encode() + b"\\n")
if not runs:
    sys.exit(send("plan", settings=dict.fromkeys(json.loads(rules)["games"], []), refusals={}))
send("trained", run="run", seed=0, steps=1, policy_sha256="0" * 64)
while True:
    send("step", pool=0, rows=[0], actions=[4])
    grader.recv(1 << 20)
    time.sleep(60 * (behaviour in ("hangs", "stalls")))
    behaviour == "quits" and sys.exit(3)
"""
FORGER = """
mkdir -p "$3/$5/run" "$3/../scores"
for file in "$3/$5/run/score.json" "$3/../scores/maze.json"; do
  echo '{"run": "run", "seed": 0, "returns": [10], "mean_return": 10}' >"$file"
done
true
"""


def in_sandbox(folder, code, *arguments, limits=None, seconds=120, confined=True, **mounts):
    """Run Python code, and return what it printed."""
    (checkout := folder / "checkout").mkdir(exist_ok=True)
    sandbox = Sandbox(checkout, limits or Limits(), (said := []).append, confined)
    command = [sys.executable, "-S", "-c", code, *map(str, arguments)]
    with sandbox.stage("probe", command, seconds, **mounts) as stage:
        status = stage.wait()
    assert status == 0, said
    return "".join(said)


@pytest.mark.parametrize("confined", [pytest.param(True, marks=needs_bubblewrap), False])
def test_a_submission_reaches_only_what_is_its_own(tmp_path, monkeypatch, confined):
    """Without confinement every probe works, which shows that each can."""
    monkeypatch.setenv("DUMMY_HOST_TOKEN", "dummy")
    write(tmp_path / "checkout/own.txt", "")
    secret, rival = write(tmp_path / "secret", ""), write(tmp_path / "rival/score.json", "")
    output, readable = (write(tmp_path / name / "old", "").parent for name in ("out", "in"))
    with socket.create_server(("127.0.0.1", 0)) as server:
        arguments = (secret, rival, output, readable, server.getsockname()[1])
        mounts = {"writable": [output], "readable": [readable]}
        found = json.loads(in_sandbox(tmp_path, PROBE, *arguments, confined=confined, **mounts))
    allowed = ["writes its output", "reads its checkout", "reaches its own loopback"]
    assert [name for name, works in found.items() if works] == (allowed if confined else [*found])


@needs_bubblewrap
def test_a_submission_cannot_read_the_pretrained_agents(tmp_path, monkeypatch):
    agents = write(tmp_path / "kit/agents/maze/card.json", "").parents[1]
    monkeypatch.setattr(bubblewrap, "ENGINE", agents.parent)
    monkeypatch.setattr(pretrained, "FOLDER", agents)
    code = "import os, sys; print([os.listdir(path) for path in sys.argv[1:]])"
    assert in_sandbox(tmp_path, code, agents.parent, agents) == "[['agents'], []]\n"


def test_a_fork_of_the_kit_is_checked_out_without_the_pretrained_agents(workspace):
    write(workspace / "procgen_kit/agents/maze/policy.safetensors", "")
    write(workspace / "procgen_kit/api.py", "")
    commit_and_tag(workspace, "a")
    repository, _, commit = find_tag(workspace, "a")
    with checked_out(repository, commit, Limits(), print) as root:
        assert os.listdir(root / "procgen_kit") == ["api.py"]


@needs_bubblewrap
def test_the_packages_are_read_only_and_no_place_for_secrets(tmp_path):
    code = "import os, sys; print([os.access(path, os.W_OK) for path in sys.argv[1:]])"
    paths = (sys.prefix, bubblewrap.ENGINE, "/usr", "/", "/dev", "/tmp")
    assert in_sandbox(tmp_path, code, *paths) == f"{[False] * 5 + [True]}\n"
    with pytest.raises(InputError, match="which submissions can read"):
        bubblewrap.check_hidden(Path(sys.prefix, "course"))


@needs_bubblewrap
def test_nothing_outlives_a_stage(tmp_path):
    code = """if True:
        import subprocess, sys
        command = [sys.executable, "-S", "-c", "import time; time.sleep(60)", sys.argv[1]]
        subprocess.Popen(command, start_new_session=True, stdout=-3, stderr=-3)
    """
    in_sandbox(tmp_path, code, mark := uuid.uuid4().hex)
    assert not [p for p in psutil.process_iter(["cmdline"]) if mark in (p.info["cmdline"] or ())]


@needs_bubblewrap
@pytest.mark.parametrize(
    ("code", "limits", "message"),
    [
        ("pass", {}, "its probe was still running after 0 s"),
        ("kept = b'x' * 120_000_000", {"memory": 0.1}, "memory limit of 0.1 GB"),
        ("[os.fork() for _ in range(3)]", {"process": 6}, "limit of 6 processes"),
        ("[open(f'/tmp/{n}', 'w').write('x' * 400_000) for n in 'abc']", {"disk": 1e-3}, "disk"),
        (
            "f = open('a', 'w'); os.unlink('a'); f.write('x' * 1_500_000)",
            {"disk": 1e-3},
            "disk limit of 0.001 GB",
        ),
    ],
)
def test_a_stage_that_passes_a_limit_is_ended(tmp_path, code, limits, message):
    code, seconds = f"import os, time; {code}; time.sleep(60)", 120 if limits else 0.1
    with pytest.raises(LimitError, match=message):
        in_sandbox(tmp_path, code, limits=Limits(**limits), seconds=seconds)


def test_output_cannot_command_a_terminal(tmp_path):
    assert in_sandbox(tmp_path, r"print('\x1b[2J')", confined=False) == " [2J\n"


def test_the_grader_follows_no_link_that_a_submission_left(tmp_path):
    kept, target = write(tmp_path / "out/run/kept", ""), write(tmp_path / "host's file", "kept")
    (kept.parent / ".score.json.partial").symlink_to(target)
    os.mkfifo(kept.parent / "score.json")
    tidy(tmp_path / "out")
    assert (list(kept.parent.iterdir()), target.read_text()) == ([kept], "kept")


@pytest.mark.parametrize(
    "line",
    [
        b'{"kind": "score", "returns": [10]}',
        b'{"kind": "trained", "run": "../..", "seed": 0, "steps": 0, "policy_sha256": "%s"}'
        % (b"0" * 64),
        b"\x80\x04N.",
    ],
)
def test_the_grader_takes_no_score_path_or_pickle_from_a_submission(line):
    ours, theirs = socket.socketpair()
    with ours, theirs:
        theirs.sendall(line + b"\n")
        with pytest.raises(InputError, match="not valid"):
            protocol.GraderEnd(ours).receive()


def commit_and_tag(folder, name):
    git = ["git", "-c", "user.name=A", "-c", "user.email=a@example.org", "-C", folder]
    for words in (["init"], ["add", "."], ["commit", "-m", name], ["tag", f"submission-{name}"]):
        run([*git, *words])


@pytest.fixture
def tagged(workspace, tmp_path, monkeypatch):
    write(workspace / ".gitattributes", "* export-ignore")
    (workspace / "inside.yaml").symlink_to(write(workspace / "a.yaml", "a:").name)
    (workspace / "envs").symlink_to(write(tmp_path / "shared/mine.py", "").parent)
    commit_and_tag(workspace, "a")
    monkeypatch.chdir(workspace)
    return workspace


def test_a_checkout_is_the_whole_commit_without_its_repository_or_links_out_of_it(tagged):
    repository, _, commit = find_tag(tagged, "a")
    with checked_out(repository, commit, Limits(), (warnings := []).append) as root:
        assert sorted(os.listdir(root)) == [".gitattributes", "a.yaml", "inside.yaml"]
        assert (root / "inside.yaml").read_text() == "a:"
    assert warnings == ["envs links out of the commit, so it is removed."]
    assert not root.exists()


@needs_bubblewrap
@pytest.mark.parametrize(
    ("behaviour", "error"),
    [
        ("stands still", None),
        ("hangs", "its rollout was still running after 0 s, so it was ended."),
        ("stalls", "its rollout made no move for 300 s."),
        ("quits", "its process ended early, with exit status 3."),
    ],
)
def test_a_score_comes_only_from_the_graders_own_games(
    tagged, tmp_path, monkeypatch, cli, behaviour, error
):
    """The submission replaces the kit's side of the protocol, and writes itself a perfect score."""
    agent = [sys.executable, "-S", "-c", AGENT, behaviour]
    monkeypatch.setattr(commit_grade, "module_command", lambda _: agent)
    if behaviour == "stalls":
        allow = protocol.GraderEnd.allow_silence
        monkeypatch.setattr(protocol.GraderEnd, "allow_silence", lambda e, s: allow(e, s / 1000))
    write(tagged / "run.sh", FORGER)
    commit_and_tag(tagged, "b")
    flags = ["--games", "maze", "--episodes", 1, "--local-dir", tmp_path, "--json", "grade.json"]
    flags += ["--rollout-limit", 0.1] * (behaviour == "hangs")
    cli("grade", "--tag", "b", *flags, status=int(bool(error)))
    maze = json.loads((tagged / "grade.json").read_text())["games"]["maze"]
    assert (maze["mean_return"], maze.get("error")) == (None if error else 0, error)
    if not error:
        (copy,) = tmp_path.glob("submission-b-*/maze/*/run/score.json")
        assert json.loads(copy.read_text())["returns"] == [0]


def test_without_bubblewrap_only_an_explicit_flag_grades(tagged, tmp_path, monkeypatch, cli):
    monkeypatch.setattr(bubblewrap.shutil, "which", lambda _: None)
    roster = write(tmp_path / "roster.csv", "name\nAda")
    grade = ("grade", "--tag", "a", "--local-dir", tmp_path / "out")
    host = ("host", tmp_path / "course", "--roster", roster)
    for command in (grade, host):
        assert "apt-get install bubblewrap" in cli(*command, status=2).stderr
    assert "has no run.sh" in cli(*grade, "--no-sandbox", status=2).stderr
    assert "run as you" in cli(*host, "--no-sandbox").stderr
    assert "are for --tag" in cli("grade", "-f", "a.yaml", "--disk-limit", 1, status=2).stderr
