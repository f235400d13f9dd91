"""run.sh, with stand-ins for Python and nvidia-smi. The first records how it is called."""

import platform
import re
import shutil
import signal
import subprocess
import sys

import pytest
from helpers import ROOT, run, write

PYTHON = """\
    #!/usr/bin/env bash
    packages="${0%/*}/../lib/python3/site-packages"
    case "$1 $2 $3" in
      "-c "*execvp*) shift 2 && exec "$@" ;;
      "-c "*"glibc"*) [[ "$0" != ${UNSUITABLE:-nothing} ]] || { echo is old >&2 && exit 1; } ;;
      "-c "*) echo bootstrap pip >>"$CALLS" ;;
      "-m venv "*) mkdir -p "$4/bin" && cp "$0" "$4/bin/python" && echo "${0##*/}" >"$4/base" ;;
      "-m pip config") echo "$PIP_CONFIG" ;;
      *) (IFS="|" && echo "$*") >>"$CALLS" ;;
    esac
    printf "a b/checkpoint_1" >"${PROCGEN_KIT_CHECKPOINT_NOTE:-/dev/null}"
    [[ "$*" != *"${FAIL_ON:-nothing}"* ]] || exit 7
    if [[ "$*" =~ torch==(.*) ]]; then
      rm -rf "$packages" && mkdir -p "$packages/torch-${BASH_REMATCH[1]}.dist-info"
    fi
"""
TOOLS = "bash cat cksum cp dirname grep mkdir mktemp readlink rm sed tail uname"
"""All that run.sh finds on its path. macOS has each of them."""
PYTORCH = "install|--index-url|https://download.pytorch.org/whl/{0}|torch==2.13.0+{0}"
LOCAL_COPY = ":env:.find-links='/wheels'"
DEFAULT = "experiments/procgen-starter-example.yaml"


@pytest.fixture
def script(tmp_path):
    root, calls, tools = tmp_path / "a path with spaces", tmp_path / "calls", tmp_path / "bin"
    write(root / "requirements.txt", "torch==2.13.0")
    shutil.copy(ROOT / "run.sh", root)
    write(tools / "python3", PYTHON).chmod(0o755)
    for tool in TOOLS.split():
        (tools / tool).symlink_to(shutil.which(tool))

    def call(*arguments, status=0, file=root / "run.sh", **env):
        calls.write_text("")
        names = "EXPERIMENT CHECKPOINT EPISODES AICROWD_IS_GRADING PYTHON TORCH_BUILD"
        env = dict.fromkeys(names.split(), "") | {"PATH": tools, "CALLS": calls} | env
        call.stderr = run([file, *arguments], cwd="/", status=status, env=env).stderr
        return calls.read_text().replace(f"{root}/", "").splitlines()

    def add(name, code):
        (tools / name).unlink(missing_ok=True)
        write(tools / name, code if "#!" in code else f"#!/bin/sh\n{code}").chmod(0o755)

    call.root, call.add = root, add
    return call


def torch_steps(script, status=0, **env):
    """Set up, and return what pip was told about torch."""
    calls = script("--setup", status=status, **env)
    return [call.partition("version-check|")[2] for call in calls if "torch" in call]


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


def test_a_failed_test_run_stops_what_follows(script):
    script("--setup")
    assert len(script("--test", "--train", status=7, FAIL_ON="check")) == 1


def test_follows_links_to_itself(script, tmp_path):
    (tmp_path / "near").symlink_to("a path with spaces/run.sh")
    (tmp_path / "bin/far").symlink_to(tmp_path / "near")
    assert script("--train", file=tmp_path / "bin/far")[-1] == f"train.py|-f|{DEFAULT}"


def test_an_interrupt_reaches_training_that_a_rollout_follows(script):
    waits = """\
        import sys, time
        try:
            print("ready", flush=True)
            time.sleep(20)
        except KeyboardInterrupt:
            sys.exit(42)
    """
    write(script.root / "train.py", waits)
    env = {"PATH": script.root.parent / "bin", "AICROWD_IS_GRADING": "1", "PYTHON": sys.executable}
    with subprocess.Popen(
        [script.root / "run.sh", "--train", "--rollout"],
        env=env,
        stdout=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as shell:
        assert shell.stdout.readline() == b"ready\n"
        shell.send_signal(signal.SIGINT)
        assert shell.wait() == 42


@pytest.mark.parametrize(
    "construct",
    [
        r"(declare|local) -[Aglnu]|\b(mapfile|readarray|coproc)\b|wait -n|\[\[ -v ",
        r"\$\{\w+(,|\^|@[A-Za-z])|\[-\d+\]|&>>|\|&|;;&",
        r"readlink -[fem]|\benv -|sed -[ir]|grep -\w*P|\b(realpath|timeout) ",
        r'(?<!\+)"\$\{(\w+_arguments|which)\[[@*]\]\}',  # An empty array, under `set -u`.
        r"(?m)^ *(\(cd .*\)|\) 9<\S+)$",  # A subshell whose failure is left to `set -e`.
    ],
)
def test_uses_nothing_that_bash_3_2_or_bsd_tools_lack(construct):
    assert not re.search(construct, (ROOT / "run.sh").read_text())


@pytest.mark.parametrize(
    ("gpus", "build", "message"),
    [
        ("7.0, 580.65.06", "cu126", ""),  # V100
        ("7.5, 580.65.06", "cu130", ""),  # T4
        ("9.0, 535.104.05", "cu126", ""),  # H100
        ("8.6, 590.44\n6.1, 590.44", "cu126", ""),
        ("12.0, 570.86.16", "cu130", "driver 580 or newer"),  # RTX 5090
        ("8.0, 515.65.01", "cpu", "from 515 to 525"),
        ("3.7, 530.30.02", "cpu", "No build of torch supports"),  # K80
        ("No devices were found", "cpu", "no usable GPU"),
    ],
)
def test_takes_the_build_of_torch_for_the_card_and_the_driver(script, gpus, build, message):
    script.add("nvidia-smi", f"echo '{gpus}'")
    assert torch_steps(script) == [PYTORCH.format(build)]
    assert message in script.stderr


def test_the_cpu_build_gives_way_to_a_gpu_and_does_not_come_back(script):
    assert torch_steps(script) == [PYTORCH.format("cpu")]
    script.add("nvidia-smi", "echo 9.0, 580.65")
    assert torch_steps(script) == [PYTORCH.format("cu130")]
    script.add("nvidia-smi", "exit 9")
    assert script("--setup") == []


def test_a_login_node_takes_a_cuda_build_that_its_jobs_keep(script):
    script.add("sbatch", "exit 1")
    assert torch_steps(script) == [PYTORCH.format("cu126")]
    script.add("nvidia-smi", "echo 9.0, 580.65")
    assert torch_steps(script) == []


def test_without_a_gpu_an_installed_torch_is_kept(script):
    (script.root / ".venv/lib/python3/site-packages/torch-2.13.0+rocm7.dist-info").mkdir(
        parents=True
    )
    assert torch_steps(script) == []


def test_a_mac_takes_the_only_build_that_it_has(script):
    script.add("uname", "echo Darwin")
    assert torch_steps(script) == []


@pytest.mark.parametrize(
    "config", [LOCAL_COPY, "global.index-url='http://a'", "install.extra-index-url='http://a'"]
)
def test_a_configured_source_replaces_pytorchs_index(script, config):
    assert torch_steps(script, PIP_CONFIG=config) == ["install|--no-deps|torch==2.13.0+cpu"]


def test_a_source_without_the_build_is_left_only_on_request(script):
    script.add("nvidia-smi", "echo 7.0, 580.65")
    lacking = {"PIP_CONFIG": LOCAL_COPY, "FAIL_ON": "--no-deps torch"}
    asked = "install|--no-deps|torch==2.13.0+cu126"
    assert torch_steps(script, **lacking) == [asked]
    assert "TORCH_BUILD=cu126 fetches it" in script.stderr
    assert torch_steps(script, TORCH_BUILD="cu126", **lacking) == [asked, PYTORCH.format("cu126")]


def test_torch_build_overrides_the_choice_and_is_remembered(script):
    script.add("nvidia-smi", "echo 9.0, 580.65")
    assert torch_steps(script, TORCH_BUILD="cpu") == [PYTORCH.format("cpu")]
    assert script("--setup") == []
    assert torch_steps(script, TORCH_BUILD="default") == ["uninstall|--yes|torch"]
    assert torch_steps(script, TORCH_BUILD="cuda 12", status=2) == []
    assert "TORCH_BUILD is 'cuda 12'" in script.stderr


def test_an_unreachable_index_names_the_way_round(script):
    torch_steps(script, status=1, FAIL_ON="--index-url", PIP_CONFIG="global.timeout='9'")
    assert "TORCH_BUILD=default" in script.stderr


def test_takes_the_first_python_that_has_wheels(script):
    script.add("python3.13", PYTHON)
    script("--setup", status=1, UNSUITABLE="*")
    assert re.search(r"(?s)3.11 to 3.14.*python3 is old.*python3.13 is old", script.stderr)
    script("--setup", status=1, UNSUITABLE="*/python3", PYTHON="python3")
    script("--setup", UNSUITABLE="*/python3")
    assert (script.root / ".venv/base").read_text() == "python3.13\n"


def test_a_python_without_ensurepip_fetches_pip(script):
    assert "bootstrap pip" in script("--setup", FAIL_ON="-m ensurepip")


@pytest.mark.parametrize(
    ("facts", "refusal"),
    [
        ({}, None),
        ({"version": (3, 14, 2), "machine": "aarch64"}, None),
        ({"system": "Darwin", "machine": "arm64", "mac_ver": ("14.0",)}, None),
        ({"version": (3, 10, 12)}, "is version"),
        ({"version": (3, 15, 0)}, "is version"),
        ({"system": "Windows"}, "WSL 2"),
        ({"system": "Darwin"}, "built for x86_64"),
        ({"system": "Darwin", "machine": "arm64", "mac_ver": ("13.6",)}, "before 14"),
        ({"libc_ver": ("glibc", "2.17")}, "glibc 2.28"),
        ({"libc_ver": ("", "")}, "glibc 2.28"),
    ],
)
def test_which_pythons_have_wheels(monkeypatch, facts, refusal):
    code = re.search(r"has_wheels='(.*?)'", (ROOT / "run.sh").read_text(), re.S)[1]
    facts = {"system": "Linux", "machine": "x86_64", "libc_ver": ("glibc", "2.28")} | facts
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", facts.pop("version", (3, 11, 0)))
        for name, value in facts.items():
            patch.setattr(platform, name, lambda value=value: value)
        try:
            reason = exec(code, {})
        except SystemExit as exit:
            reason = exit.code
    assert refusal in reason if refusal else reason is None
