"""Running a command while watching the memory of all its processes."""

import contextlib
import platform
import re
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
KIT = [sys.executable, "-m", "procgen_kit"]


def processor() -> str:
    """Return the CPU's model name."""
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else platform.machine()


def tree_memory(root: psutil.Process) -> int:
    """Bytes, as proportional set size, so that a shared page counts once."""
    total = 0
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                total += process.memory_full_info().pss
    return total


def end_tree(root: psutil.Process) -> None:
    """The others get a moment, in which the kit's janitor removes Ray's files."""
    others = []
    with contextlib.suppress(psutil.NoSuchProcess):
        others = root.children(recursive=True)
        root.kill()
        root.wait()
    for process in psutil.wait_procs(others, timeout=3)[1]:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def run_and_watch(command: Sequence[str], interval: float) -> list[int]:
    """The memory of the process tree, every `interval` seconds."""
    samples = []
    with subprocess.Popen(command, cwd=ROOT, stdout=sys.stderr) as process:
        root = psutil.Process(process.pid)
        while process.poll() is None:
            samples.append(tree_memory(root))
            time.sleep(interval)
    if process.returncode:
        raise SystemExit(f"{command} failed with status {process.returncode}")
    return samples
