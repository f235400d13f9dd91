import ctypes
import hashlib
import platform
import sys

import numpy as np
import pytest
from helpers import run

from procgen_kit.environments import pools, qt
from procgen_kit.errors import RunError

PLAY = """
pool = pools.import_envpool().make_gymnasium("StarpilotEasy-v0", num_envs=1, seed=1)
frames = [pool.reset()[0], *(pool.step(np.array([n % 15]))[0] for n in range(30))]
digest = hashlib.sha256(np.stack(frames)).hexdigest()
"""
ON_A_BARE_SYSTEM = f"""
import ctypes, hashlib, re
import numpy as np
from procgen_kit.environments import pools

def load(name, *mode, real=ctypes.CDLL):
    if "libQt5" in str(name):
        raise OSError("libGL.so.1: cannot open shared object file")
    return real(name, *mode)

ctypes.CDLL = load
{PLAY}
print(digest, *re.findall(r"libGL\\.so|libglib|libgthread", open("/proc/self/maps").read()))
"""


@pytest.mark.skipif(not qt._wheel_folder(), reason="this system has no wheel of Qt")
def test_procgen_draws_the_same_frames_without_libgl_and_glib():
    here = {"pools": pools, "np": np, "hashlib": hashlib}
    exec(PLAY, here)
    assert run([sys.executable, "-c", ON_A_BARE_SYSTEM]).stdout.split() == [here["digest"]]


@pytest.mark.parametrize(
    ("system", "fix"), [("Linux", "apt-get install libqt5gui5"), ("Darwin", "brew install qt@5")]
)
def test_a_system_without_qt_is_told_how_to_get_it(monkeypatch, system, fix):
    def fail(name, *_):
        raise OSError(f"{name}: not found")

    monkeypatch.setattr(ctypes, "CDLL", fail)
    monkeypatch.setattr(platform, "system", lambda: system)
    monkeypatch.setattr(qt, "_wheel_folder", lambda: None)
    with pytest.raises(RunError, match=f"(?s)not found.*{fix}"):
        qt.load_qt.__wrapped__()
