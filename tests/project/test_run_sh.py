"""run.sh, with a stand-in for Python that records how it is called."""

import shutil

import pytest
from helpers import ROOT, run, write

PYTHON = """\
    #!/usr/bin/env bash
    case "$1 $2" in
      "-c "*) ;;
      "-m venv") mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
      *) (IFS="|" && echo "$*") >>"$CALLS" ;;
    esac
    printf "a b/checkpoint_1" >"${PROCGEN_KIT_CHECKPOINT_NOTE:-/dev/null}"
    [[ "$*" != *"${FAIL_ON:-nothing}"* ]] || exit 7
"""
DEFAULT = "experiments/procgen-starter-example.yaml"


@pytest.fixture
def script(tmp_path):
    root, calls = tmp_path / "a path with spaces", tmp_path / "calls"
    write(root / "requirements.txt", "a==1")
    shutil.copy(ROOT / "run.sh", root)
    write(tmp_path / "python", PYTHON).chmod(0o755)

    def call(*arguments, status=0, **env):
        calls.write_text("")
        unset = dict.fromkeys(("EXPERIMENT", "CHECKPOINT", "EPISODES", "AICROWD_IS_GRADING"), "")
        env = unset | {"PYTHON": tmp_path / "python", "CALLS": calls} | env
        run([root / "run.sh", *arguments], cwd="/", status=status, env=env)
        return calls.read_text().replace(f"{root}/", "").splitlines()

    call.root = root
    return call


def installs(calls):
    return any("install" in call for call in calls)


def test_installs_once_and_again_when_the_requirements_change(script):
    assert installs(script("--setup"))
    assert script("--train") == [f"train.py|-f|{DEFAULT}"]
    write(script.root / "requirements.txt", "a==2")
    mine = write(script.root / ".venv/mine.txt", "keep me")
    assert installs(script("--train"))
    assert mine.exists()


def test_a_failed_installation_is_tried_again(script):
    script("--setup", status=1, FAIL_ON="install")
    assert installs(script("--setup"))


def test_arguments_go_to_the_action_before_them(script):
    script("--setup")
    calls = script(
        "--train", "--local-dir", "a b", "--rollout", "--seed", "1", EXPERIMENT="my file"
    )
    assert calls == [
        "train.py|-f|my file|--local-dir|a b",
        "rollout.py|a b/checkpoint_1|--episodes|5|--seed|1",
    ]
    assert script("--train", "--rollout", "--set", "a=1")[0] == f"train.py|-f|{DEFAULT}|--set|a=1"
    assert script("--rollout") == [f"rollout.py|-f|{DEFAULT}|--episodes|5"]
    assert script("--rollout", CHECKPOINT="c d", EPISODES=9) == ["rollout.py|c d|--episodes|9"]
    assert script("--rollout", "e", CHECKPOINT="c d") == ["rollout.py|--episodes|5|e"]


def test_passes_on_the_exit_status(script):
    script("--setup")
    assert len(script("--train", status=7, FAIL_ON="train.py")) == 1
    assert len(script("--train", "--rollout", status=7, FAIL_ON="train.py")) == 1
    assert script("--trian", status=2) == script(status=2) == []


def test_sourcing_only_sets_variables(script):
    code = 'source "$0" --train; false; echo "$EXPERIMENT"'
    process = run(["bash", "-c", code, script.root / "run.sh"], env={"EXPERIMENT": ""})
    assert process.stdout == f"{DEFAULT}\n"
    assert not (script.root / ".venv").exists()


def test_under_grading_it_installs_nothing_and_resumes(script):
    assert script(AICROWD_IS_GRADING="true") == [f"train.py|-f|{DEFAULT}|--resume"]
    assert not (script.root / ".venv").exists()
