#!/usr/bin/env bash
# The entry point. Source it to read the settings below without running anything.

export EXPERIMENT_DEFAULT="experiments/procgen-starter-example.yaml"
export EXPERIMENT="${EXPERIMENT:-$EXPERIMENT_DEFAULT}"
export CHECKPOINT="${CHECKPOINT:-}" # Empty means the newest checkpoint of EXPERIMENT.
export EPISODES="${EPISODES:-5}"

if (return 0 2>/dev/null); then return 0; fi
set -euo pipefail

root="$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")"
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
EOF
}

fail() {
  echo "Error: $1" >&2
  exit "${2:-1}"
}

find_python() {
  local candidate
  for candidate in ${PYTHON:+"$PYTHON"} python3 python3.11 python3.12 python3.13 python3.14 python; do
    if "$candidate" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
      echo "$candidate"
      return
    fi
    [[ -z "${PYTHON:-}" ]] || break
  done
  fail "Python 3.11 or newer is needed. Install one, or name it: PYTHON=/path/to/python ./run.sh ..."
}

set_up() {
  if [[ -n "${AICROWD_IS_GRADING:-}" ]]; then # The image has everything, and there is no network.
    [[ -x "$python" ]] || python="$(find_python)"
    return
  fi
  local stamp="$venv/procgen-kit-installed" wanted base
  wanted="$root $(cat -- "$root/requirements.txt" "$root/pyproject.toml" 2>/dev/null | cksum || true)"
  [[ ! -x "$python" || "$(cat -- "$stamp" 2>/dev/null)" != "$wanted" ]] || return 0
  (
    if command -v flock >/dev/null; then flock 9 || true; fi # Another run.sh may be at it.
    [[ ! -x "$python" || "$(cat -- "$stamp" 2>/dev/null)" != "$wanted" ]] || exit 0
    if ! "$python" -m pip --version >/dev/null 2>&1; then
      base="$(find_python)"
      "$base" -m venv "$venv" ||
        fail "cannot make $venv. On Debian and Ubuntu, Python needs the package python3-venv."
    fi
    echo "Installing requirements.txt into $venv. The first time takes a few minutes." >&2
    cd -- "$root"
    install() {
      "$python" -m pip install --disable-pip-version-check "$@" >>"$venv/pip.log" 2>&1 || {
        tail -n 20 -- "$venv/pip.log" >&2
        fail "the installation failed. The whole log is $venv/pip.log."
      }
    }
    install -r requirements.txt
    if [[ -d procgen_kit ]]; then install --no-deps --no-build-isolation -e .; fi
    echo "$wanted" >"$stamp"
  ) 9<"$root/requirements.txt"
}

# Runs a step that is not the last, and passes signals on to it as `exec` would.
run_step() {
  local child status signal
  env --default-signal=INT "$@" <&0 &
  child=$!
  for signal in INT TERM HUP; do
    # shellcheck disable=SC2064
    trap "kill -$signal $child 2>/dev/null || true" "$signal"
  done
  while :; do
    wait "$child" && status=0 || status=$?
    kill -0 "$child" 2>/dev/null || break
  done
  trap - INT TERM HUP
  return "$status"
}

declare -A asked=()
test_arguments=() train_arguments=() rollout_arguments=() action=""
for argument in "$@"; do
  case "$action:$argument" in
    *:--setup | *:--test | *:--train | *:--rollout) action="${argument#--}" asked[$action]=1 ;;
    :-h | :--help) usage && exit 0 ;;
    # After --train --rollout, these can only be meant for training.
    rollout:--set | rollout:--local-dir | rollout:--resume)
      [[ -z "${asked[train]:-}" ]] || action=train
      if [[ "$action" == train ]]; then train_arguments+=("$argument"); else rollout_arguments+=("$argument"); fi
      ;;
    test:*) test_arguments+=("$argument") ;;
    train:*) train_arguments+=("$argument") ;;
    rollout:*) rollout_arguments+=("$argument") ;;
    *) usage >&2 && fail "unknown argument '$argument'." 2 ;;
  esac
done
if [[ -n "${AICROWD_IS_GRADING:-}" ]]; then # The evaluator may restart the machine at any time.
  [[ -n "$action" ]] || action=train asked[train]=1
  train_arguments+=(--resume)
fi
[[ -n "$action" ]] || { usage >&2 && exit 2; }

set_up

if [[ -n "${asked[test]:-}" ]]; then
  if [[ -d "$root/tests" ]]; then
    (cd -- "$root" && "$python" -m pytest "${test_arguments[@]}")
  else
    (cd -- "$root" && "$python" -m procgen_kit check -f "$EXPERIMENT" "${test_arguments[@]}")
  fi
fi

train=("$python" "$root/train.py" -f "$EXPERIMENT" "${train_arguments[@]}")
if [[ -z "${asked[rollout]:-}" ]]; then
  [[ -z "${asked[train]:-}" ]] || exec "${train[@]}"
  exit 0
fi
if [[ -n "${asked[train]:-}" ]]; then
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
[[ " ${rollout_arguments[*]} " == *" --steps"[\ =]* ]] || which+=(--episodes "$EPISODES")
exec "$python" "$root/rollout.py" "${which[@]}" "${rollout_arguments[@]}"
