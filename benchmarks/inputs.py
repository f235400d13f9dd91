"""Makes the data that the shipped experiments read, under data/. What is there already is kept."""

import argparse
import shlex
import subprocess
import sys
from typing import Any

from benchmarks.processes import KIT, ROOT

_MIXED = "--noise 0 --noise 0.5 --noise 1 --noise 2 --noise 4"
_POOR = "--noise 1 --noise 1.5 --noise 2 --noise 4 --noise 8"
DEMONSTRATIONS = {
    "cartpole": ("policy_gradient/ppo-cartpole", "--episodes 20"),
    "cartpole-mixed": (
        "policy_gradient/ppo-cartpole",
        "--episodes 200 --noise 0 --noise 0.5 --noise 1 --noise 1",
    ),
    "pendulum": ("actor_critic/sac-pendulum", "--episodes 50 --noise 0.1"),
    "pendulum-mixed": ("actor_critic/sac-pendulum", f"--episodes 100 {_MIXED}"),
    "pendulum-poor": ("actor_critic/sac-pendulum", f"--episodes 100 {_POOR}"),
    "recall": ("memory/r2d2-recall", "--episodes 100"),
}
"""For each, the experiment that trains its agent, and the flags of `collect`."""
NAMES = (*DEMONSTRATIONS, "fashion-mnist")


def _run(*command: str) -> None:
    print(shlex.join(command), file=sys.stderr, flush=True)
    subprocess.run(command, cwd=ROOT, stdout=sys.stderr, check=True)


def make(name: str) -> None:
    if (ROOT / "data" / name).exists():
        return
    if name not in DEMONSTRATIONS:
        _run(sys.executable, "-m", "benchmarks.fashion_mnist", f"data/{name}")
        return
    experiment, flags = DEMONSTRATIONS[name]
    training = f"-f experiments/{experiment}.yaml -s 0 --local-dir data/agents --no-mlflow --resume"
    _run(*KIT, "train", "--in-process", *training.split())
    agent = f"data/agents/{experiment.partition('/')[2]}"
    _run(*KIT, "collect", agent, "--out", f"data/{name}", "--seed", "0", *flags.split())


def make_for(config: dict[str, Any]) -> None:
    """What an experiment with this `config` reads, if it is one of these."""
    path = config.get("input") or config.get("env_config", {}).get("folder", "")
    if (name := path.removeprefix("data/")) in NAMES:
        make(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"only some of {', '.join(NAMES)}")
    names = parser.parse_args().names
    if unknown := set(names) - set(NAMES):
        parser.error(f"there is no data called {', '.join(sorted(unknown))}")
    for name in names or NAMES:
        make(name)


if __name__ == "__main__":
    main()
