"""The bubblewrap command that confines a submission, and what it lets the submission see."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from procgen_kit.checkpoints import pretrained
from procgen_kit.errors import InputError
from procgen_kit.grading.limits import GB, Limits
from procgen_kit.plugins import workspace

ENGINE = Path(__file__).resolve().parents[1]
_SYSTEM = (
    *("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"),
    *("/etc/fonts", "/sys/devices/system", "/sys/module/nvidia", "/sys/module/nvidia_uvm"),
)
_DONOR_COPY = ("LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")
_ETC = {
    "passwd": "entrant:x:1000:1000::/tmp:/bin/sh\n",
    "group": "entrant:x:1000:\n",
    "hosts": "127.0.0.1 localhost\n::1 localhost\n",
}


def packages() -> list[Path]:
    """Return what every submission may read: the system's programs, Python and this kit."""
    paths = [*_SYSTEM, sys.prefix, sys.base_prefix, *site.getsitepackages()]
    paths += [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    paths += filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))
    shipped = (*workspace.PACKAGES, "experiments", "callbacks.py")
    return [*map(Path, paths), ENGINE, *(workspace.DEFAULT / name for name in shipped)]


def check_hidden(folder: Path) -> None:
    """Refuse a folder for results or secrets that every submission could read."""
    for visible in packages():
        if folder.resolve().is_relative_to(visible.resolve()):
            raise InputError(
                f"{folder} is inside {visible}, which submissions can read. Choose another folder."
            )


def environment() -> dict[str, str]:
    """Return the variables of a confined process. Only `_DONOR_COPY` come from this one."""
    inherited = {name: os.environ[name] for name in _DONOR_COPY if name in os.environ}
    own = {"HOME": "/tmp", "USER": "entrant", "LANG": "C.UTF-8"}
    return inherited | own | {"PATH": "/usr/local/bin:/usr/bin:/bin"}


def command(
    scratch: Path, limits: Limits, writable: Sequence[Path], readable: Sequence[Path] = ()
) -> list[str]:
    """Return `bwrap` and its options. `scratch` is an empty folder, for /tmp and /etc."""
    words = [shutil.which("bwrap") or "bwrap", "--unshare-all", "--unshare-user"]
    words += ["--disable-userns", "--cap-drop", "ALL", "--die-with-parent", "--new-session"]
    words += ["--uid", "1000", "--gid", "1000", "--hostname", "localhost"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    words += ["--size", str(int(limits.memory * GB / 2)), "--tmpfs", "/dev/shm"]
    (scratch / "tmp").mkdir()
    mounts = [("--bind", scratch / "tmp", Path("/tmp"))]
    for name, text in _ETC.items():
        (scratch / name).write_text(text)
        mounts.append(("--ro-bind", scratch / name, Path("/etc", name)))
    mounts += [("--dev-bind", device, device) for device in sorted(Path("/dev").glob("nvidia*"))]
    mounts += [("--ro-bind-try", path, path) for path in (*packages(), *readable)]
    mounts += [("--bind", path, path) for path in writable]
    words += [str(word) for mount in mounts for word in mount]
    if pretrained.FOLDER.is_dir():
        words += ["--tmpfs", str(pretrained.FOLDER), "--remount-ro", str(pretrained.FOLDER)]
    return [*words, "--remount-ro", "/dev", "--remount-ro", "/"]


def limited(limits: Limits) -> list[str]:
    """Return the prefix by which the kernel stops what is too quick for the watchdog.

    Its limits are higher, so that the watchdog normally acts first and names the cause.
    """
    largest_file = max(2 * limits.disk, limits.memory) * GB  # Shared memory is a file too.
    kernel = [f"--nproc={2 * limits.process}", f"--fsize={int(largest_file)}", "--core=0"]
    return ["choom", "-n", "1000", "--", "prlimit", *kernel, "--"]


def why_unavailable() -> str | None:
    """Return why this machine cannot confine a submission, or None if it can."""
    if not shutil.which("bwrap"):
        return "bwrap is not installed"
    with tempfile.TemporaryDirectory() as scratch:
        words = [*command(Path(scratch), Limits(), []), *limited(Limits()), sys.executable, "-V"]
        probe = subprocess.run(
            words, env=environment(), capture_output=True, text=True, check=False
        )
    return (probe.stderr.strip() or "bwrap failed") if probe.returncode else None


def require() -> None:
    if cause := why_unavailable():
        raise InputError(
            f"submissions cannot be confined on this machine ({cause}), so none is graded.\n"
            "  It takes Linux and bubblewrap 0.8 or newer: sudo apt-get install bubblewrap\n"
            "  A container must allow user namespaces, as must AppArmor on Ubuntu 24.04.\n"
            "  For code that you trust, --no-sandbox runs it as you, without confinement."
        )
