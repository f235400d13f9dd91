#!/usr/bin/env bash
# The entry point. Source it to read the settings below without running anything.

export EXPERIMENT_DEFAULT="experiments/procgen-starter-example.yaml"
export EXPERIMENT="${EXPERIMENT:-$EXPERIMENT_DEFAULT}"
export CHECKPOINT="${CHECKPOINT:-}" # Empty means the newest checkpoint of EXPERIMENT.
export EPISODES="${EPISODES:-5}"

if (return 0 2>/dev/null); then return 0; fi
set -euo pipefail

# What follows must run on macOS, which has bash 3.2 and BSD tools. There an empty array counts as
# unset, and `set -e` does not notice a subshell that fails.
script="${BASH_SOURCE[0]}"
while [[ -L "$script" ]]; do
  target="$(readlink -- "$script")"
  [[ "$target" == /* ]] || target="$(dirname -- "$script")/$target"
  script="$target"
done
root="$(CDPATH="" cd -P -- "$(dirname -- "$script")" && pwd)"
venv="$root/.venv"
python="$venv/bin/python"

usage() {
  cat <<EOF
Usage: run.sh [--setup] [--test] [--train] [--rollout] [ARGUMENT...]

  --setup     make .venv from requirements.txt, as the others do when it is needed
  --test      run the tests
  --train     train EXPERIMENT ($EXPERIMENT)
  --rollout   play EPISODES ($EPISODES) episodes with CHECKPOINT, or with EXPERIMENT's newest

Arguments go to the action before them, as in:
  ./run.sh --train --set config.lr=1e-4 --rollout --video-dir videos

Set-up takes the Python that PYTHON names, and the build of torch that TORCH_BUILD names
(cpu, cu126, cu130 or default). Without them it chooses both.
EOF
}

say() { echo "$1" >&2; }

fail() {
  say "Error: $1"
  exit "${2:-1}"
}

# Exits with the reason if requirements.txt has no wheels for the Python that runs it.
has_wheels='
import platform, sys, sysconfig
system, machine, (libc, glibc) = platform.system(), platform.machine(), platform.libc_ver()
if system not in ("Linux", "Darwin"):
    sys.exit("is not on Linux or macOS. On Windows, use WSL 2: wsl --install")
if not (3, 11) <= sys.version_info[:2] <= (3, 14):
    sys.exit("is version " + platform.python_version())
if platform.python_implementation() != "CPython" or sysconfig.get_config_var("Py_GIL_DISABLED"):
    sys.exit("is not the standard build of CPython")
if (system, machine) not in (("Linux", "x86_64"), ("Linux", "aarch64"), ("Darwin", "arm64")):
    sys.exit("is built for %s. The wheels are for Linux on x86_64 or aarch64, and Apple silicon" % machine)
if system == "Darwin" and int(platform.mac_ver()[0].split(".")[0]) < 14:
    sys.exit("is on a macOS before 14")
if system == "Linux" and (libc != "glibc" or [int(n) for n in glibc.split(".")[:2]] < [2, 28]):
    sys.exit("is on a Linux without glibc 2.28 or newer. Use the Dockerfile")
'

find_python() {
  local candidate reason reasons=""
  for candidate in "${PYTHON:-python3}" python3.11 python3.12 python3.13 python3.14 python; do
    if command -v "$candidate" >/dev/null; then
      reason="$("$candidate" -c "$has_wheels" 2>&1)" && echo "$candidate" && return
      reasons="$reasons  $candidate ${reason%%$'\n'*}."$'\n'
    fi
    [[ -z "${PYTHON:-}" ]] || break
  done
  fail "no suitable Python was found${PYTHON:+ at PYTHON=$PYTHON}. The pinned packages have wheels for 3.11 to 3.14.
${reasons}Install one (without root: uv python install 3.13), or name it: PYTHON=/path/to/python ./run.sh ..."
}

# Debian and Ubuntu leave pip out of a bare Python. Its wheel can install itself, without root.
bootstrap_pip='
import hashlib, os, re, subprocess, sys, tempfile
from urllib.parse import urljoin
from urllib.request import urlopen
name = "pip-26.3.1-py3-none-any.whl"
digest = "5a08f47025d7d2502ca1434017098ba9ad26ab253cbfde8065aa4accc0d22afb"
page = urlopen((os.environ.get("PIP_INDEX_URL") or "https://pypi.org/simple").rstrip("/") + "/pip/", timeout=60)
link = re.search("href=\"([^\"]*%s)" % name, page.read().decode())[1]
content = urlopen(urljoin(page.url, link), timeout=60).read()
if hashlib.sha256(content).hexdigest() != digest:
    sys.exit(name + " has the wrong checksum.")
with tempfile.TemporaryDirectory() as folder:
    wheel = os.path.join(folder, name)
    with open(wheel, "wb") as file:
        file.write(content)
    sys.exit(subprocess.call([sys.executable, wheel + "/pip", "install", "--no-index", wheel]))
'

make_venv() {
  local base
  base="$(find_python)" || exit
  "$base" -m venv --without-pip "$venv" || fail "cannot make $venv."
  { "$python" -m ensurepip --default-pip || "$python" -c "$bootstrap_pip"; } >>"$log" 2>&1 ||
    fail "cannot install pip: see $log. On Debian and Ubuntu, the package python3-venv has it."
}

has_torch() {
  # shellcheck disable=SC2206 # The argument may be a pattern.
  local found=("$venv"/lib/python*/site-packages/torch-$1.dist-info)
  [[ -e "${found[0]}" ]]
}

# Sets `build` to the build of torch that suits the GPUs, `is_settled` if one is usable, and `why`.
# The limits are those of PyTorch's CUDA support matrix for 2.12 to 2.14, and of CUDA's drivers.
detect_torch_build() {
  local gpus capability driver oldest=999 newest=0
  build=cpu is_settled="" why=""
  if [[ "$(uname -s)" == Darwin ]]; then
    build=default
  elif gpus="$(nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader 2>/dev/null)" &&
    [[ "$gpus" == [0-9]* ]]; then
    while IFS=", " read -r capability driver; do
      [[ "$capability" == [0-9]*.[0-9] ]] || continue
      capability="${capability/./}"
      [[ "$capability" -ge "$oldest" ]] || oldest="$capability"
      [[ "$capability" -le "$newest" ]] || newest="$capability"
    done <<<"$gpus"
    driver="${gpus##*, }" && driver="${driver%%.*}"
    if [[ "$newest" -ge 100 ]] || { [[ "$oldest" -ge 75 && "$driver" -ge 580 ]] && ! has_torch "*+cu126"; }; then
      build=cu130 is_settled=1
      [[ "$driver" -ge 580 ]] || why="This GPU needs NVIDIA's driver 580 or newer, and has $driver."
    elif [[ "$newest" -lt 50 ]]; then
      why="No build of torch supports this GPU any more."
    elif [[ "$driver" -lt 525 ]]; then
      why="To use the GPU, update NVIDIA's driver from $driver to 525 or newer."
    else
      build=cu126 is_settled=1
    fi
  elif command -v sbatch >/dev/null || command -v qsub >/dev/null || command -v bsub >/dev/null; then
    build=cu126 why="This looks like a cluster's login node, so its jobs may have GPUs."
  elif command -v nvidia-smi >/dev/null; then
    why="nvidia-smi lists no usable GPU. If there is one, it needs NVIDIA's driver 525 or newer."
  fi
}

# A named build, or one that was chosen for a GPU, is remembered. So nodes that share .venv never
# change it under one another, while the CPU build gives way as soon as a GPU appears.
choose_torch_build() {
  is_settled=1 why="" build="${TORCH_BUILD:-}" is_named="${TORCH_BUILD:+named}"
  [[ -n "$build" || ! -f "$venv/torch-build" ]] || read -r build is_named <"$venv/torch-build"
  [[ -n "$build" ]] || detect_torch_build
  [[ "$build" =~ ^(default|cpu|xpu|cu[0-9]+|rocm[0-9.]+)$ ]] ||
    fail "TORCH_BUILD is '$build'. It should be cpu, cu126, cu130 or another of PyTorch's builds, or default." 2
  choice="${is_settled:+$build $is_named}"
}

pip_logged() { "$python" -m pip --disable-pip-version-check "$@" >>"$log" 2>&1; }

fail_to_install() {
  tail -n 20 -- "$log" >&2
  fail "the installation failed. The whole log is $log.${1:+ $1}"
}

# Installs the chosen build of the pinned torch. What this leaves undone, requirements.txt does.
install_torch() {
  local version sources from_pytorch=1
  version="$(sed -n 's/^torch==\([0-9.]*\)[[:space:]]*$/\1/p' requirements.txt)"
  [[ -n "$version" ]] || return 0
  if has_torch "$version+$build" || { [[ -z "$is_settled" ]] && has_torch "$version*"; }; then return 0; fi
  if [[ "$build" == cu130 ]] && has_torch "$version"; then return 0; fi # PyPI's is that build.
  if [[ "$build" != default ]]; then
    say "${why:+$why }Taking torch's $build build. TORCH_BUILD names another."
    sources="$("$python" -m pip config list 2>/dev/null && sed -n '/^-/p' requirements.txt)"
    if grep -Eq '^([^=]*\.|--)((extra-)?index-url|find-links|no-index)|^-[if]' <<<"$sources"; then
      pip_logged install --no-deps "torch==$version+$build" && return 0
      from_pytorch="$is_named"
    fi
    if [[ -n "$from_pytorch" ]]; then
      pip_logged install --index-url "https://download.pytorch.org/whl/$build" "torch==$version+$build" ||
        fail_to_install "TORCH_BUILD=default takes torch from pip's usual index instead."
      return 0
    fi
    say "pip's configured sources lack it, so their own build, which may be for the CPU alone, is taken. TORCH_BUILD=$build fetches it from PyTorch's index."
  fi
  if has_torch "$version+*"; then pip_logged uninstall --yes torch || fail_to_install; fi
}

is_set_up() { [[ -x "$python" && "$(cat -- "$stamp" 2>/dev/null)" == "$wanted" ]]; }

set_up() {
  if [[ -n "${AICROWD_IS_GRADING:-}" ]]; then # The image has everything, and there is no network.
    [[ -x "$python" ]] || python="$(find_python)"
    return
  fi
  choose_torch_build
  stamp="$venv/procgen-kit-installed" log="$venv/pip.log"
  wanted="$root $choice $(cat -- "$root/requirements.txt" "$root/pyproject.toml" 2>/dev/null | cksum || true)"
  ! is_set_up || return 0
  (
    if command -v flock >/dev/null; then flock 9 || true; fi # Another run.sh may be at it.
    ! is_set_up || exit 0
    "$python" -m pip --version >/dev/null 2>&1 || make_venv
    say "Installing requirements.txt into $venv. The first time takes a few minutes."
    cd -- "$root" && rm -f -- "$stamp" || exit
    install_torch
    pip_logged install -r requirements.txt || fail_to_install
    [[ ! -d procgen_kit ]] || pip_logged install --no-deps --no-build-isolation -e . || fail_to_install
    echo "$choice" >"$venv/torch-build" && echo "$wanted" >"$stamp"
  ) 9<"$root/requirements.txt" || exit
}

# Runs a step that is not the last, and passes signals on to it as `exec` would.
run_step() {
  local child status signal signalled
  # A background command starts with SIGINT ignored, which bash 3.2 and BSD's env cannot undo.
  "$python" -c 'import os, signal, sys
signal.signal(signal.SIGINT, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])' "$@" <&0 &
  child=$!
  for signal in INT TERM HUP; do
    # shellcheck disable=SC2064
    trap "signalled=1; kill -$signal $child 2>/dev/null || true" "$signal"
  done
  while :; do
    signalled=""
    wait "$child" && status=0 || status=$?
    [[ -n "$signalled" ]] || break # A signal ends `wait` early, with a status of its own.
  done
  trap - INT TERM HUP
  return "$status"
}

test_arguments=() train_arguments=() rollout_arguments=() action="" asked=""
is_asked() { [[ "$asked " == *" $1 "* ]]; }
for argument in ${1+"$@"}; do
  case "$action:$argument" in
    *:--setup | *:--test | *:--train | *:--rollout) action="${argument#--}" asked="$asked ${argument#--}" ;;
    :-h | :--help) usage && exit 0 ;;
    # After --train --rollout, these can only be meant for training.
    rollout:--set | rollout:--local-dir | rollout:--resume)
      ! is_asked train || action=train
      if [[ "$action" == train ]]; then train_arguments+=("$argument"); else rollout_arguments+=("$argument"); fi
      ;;
    test:*) test_arguments+=("$argument") ;;
    train:*) train_arguments+=("$argument") ;;
    rollout:*) rollout_arguments+=("$argument") ;;
    *) usage >&2 && fail "unknown argument '$argument'." 2 ;;
  esac
done
if [[ -n "${AICROWD_IS_GRADING:-}" ]]; then # The evaluator may restart the machine at any time.
  [[ -n "$action" ]] || action=train asked=" train"
  train_arguments+=(--resume)
fi
[[ -n "$action" ]] || { usage >&2 && exit 2; }

set_up

if is_asked test; then
  if [[ -d "$root/tests" ]]; then tests=(pytest); else tests=(procgen_kit check -f "$EXPERIMENT"); fi
  (cd -- "$root" && "$python" -m "${tests[@]}" ${test_arguments[@]+"${test_arguments[@]}"}) || exit
fi

train=("$python" "$root/train.py" -f "$EXPERIMENT" ${train_arguments[@]+"${train_arguments[@]}"})
if ! is_asked rollout; then
  ! is_asked train || exec "${train[@]}"
  exit 0
fi
if is_asked train; then
  note="$(mktemp)"
  trap 'rm -f -- "$note"' EXIT
  PROCGEN_KIT_CHECKPOINT_NOTE="$note" run_step "${train[@]}"
  CHECKPOINT="${CHECKPOINT:-$(cat -- "$note")}"
  rm -f -- "$note"
  [[ -n "$CHECKPOINT" ]] || fail "training wrote no checkpoint to roll out."
fi

# A path straight after --rollout, else CHECKPOINT, else the newest of the experiment.
which=()
if [[ "${rollout_arguments[0]:--}" == -* ]]; then
  if [[ -n "$CHECKPOINT" ]]; then which=("$CHECKPOINT"); else which=(-f "$EXPERIMENT"); fi
fi
[[ " ${rollout_arguments[*]:-} " == *" --steps"[\ =]* ]] || which+=(--episodes "$EPISODES")
exec "$python" "$root/rollout.py" ${which[@]+"${which[@]}"} ${rollout_arguments[@]+"${rollout_arguments[@]}"}
