"""A real `procgen-kit train` in the background, to be watched and signalled."""

import contextlib
import os
import subprocess
import time

import psutil
from fork_server import shared_server
from helpers import KIT

from procgen_kit.runs.result_files import read_results


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(0.05)
    return value


class Training(contextlib.AbstractContextManager):
    def __init__(self, file, *arguments, env=None, forked=True):
        """Unless it is `forked`, each of its processes is a new interpreter, as a user's are."""
        env = (shared_server().environment if forked else {}) | (env or {})
        self.folder, self._log = file.parent, file.parent / "train.log"
        command = [*KIT, "train", "-f", file, "--local-dir", self.folder / "out", *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                cwd=self.folder,
                env=os.environ | env,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self._seen = set()

    def __exit__(self, *_):
        for process in [*self.descendants(), self.process]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()

    @property
    def output(self):
        return self._log.read_text()

    def rows(self):
        return [row for run in self.folder.glob("out/*/*") for row in read_results(run)]

    def until(self, condition):
        wait_for(lambda: condition() or self.process.poll() is not None)
        assert condition(), self.output
        self.descendants()

    def descendants(self):
        """Every process that it has been seen to start and that still lives."""
        if self.process.poll() is None:
            self._seen.update(shared_server().descendants(psutil.Process(self.process.pid)))
        return [process for process in self._seen if _is_alive(process)]

    def finish(self, status):
        assert self.process.wait(240) == status, self.output
        wait_for(lambda: not self.descendants(), 30)


def _is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False
