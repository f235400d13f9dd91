"""A pytest plug-in that runs the tests once with coverage, and then forks for each mutant."""

import functools
import gc
import hashlib
import os
import resource
import signal
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from types import FunctionType
from typing import Any

import coverage
import psutil
import pytest

from benchmarks.mutation.mutants import Mutant, holders, mutants_of

_KILLED = "killed"
_FAILED, _BROKEN = 10, 11
"""Exit statuses of a fork: a test failed, or the mutant could not be applied."""
_SPARE_MEMORY = 2 << 30


class MutationRun:
    """Tests each mutant of `files`, and prints the survivors. `scores` has (killed, all) by file.

    Verdicts are kept in pytest's cache. A killed mutant is not tried again until its function
    changes, and a survivor meets only the tests whose file has changed.
    """

    def __init__(self, files: list[Path], scope: list[Path], max_tests: int, fresh: bool) -> None:
        self.files, self.scope, self.max_tests, self.fresh = files, scope, max_tests, fresh
        self.scores: dict[Path, tuple[int, int]] = {}
        self._seconds: dict[str, float] = {}
        self._is_fork = False
        self._pass_in_fork: set[str] = set()

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session: pytest.Session) -> bool:
        if session.testsfailed or not session.items:
            return True
        self._items = {item.nodeid: item for item in session.items}
        self._coverage = self._run_unmutated(session.items)
        if session.testsfailed:
            return True
        self._sizes = Counter[str]()
        for file in self._coverage.measured_files():
            for tests in self._coverage.contexts_by_lineno(file).values():
                self._sizes.update(tests)
        self._functions = defaultdict(list)
        gc.unfreeze()  # `get_objects` leaves out frozen objects, and conftest.py freezes imports.
        for each in gc.get_objects():
            if type(each) is FunctionType:
                self._functions[each.__code__.co_filename, each.__code__.co_qualname].append(each)
        gc.freeze()  # A collection in a fork would copy every page.
        print()
        for file in self.files:
            self._test_file(file, session.config)
        return True

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_makereport(self, call: pytest.CallInfo[None]) -> None:
        if self._is_fork and call.excinfo and not call.excinfo.errisinstance(pytest.skip.Exception):
            os._exit(_FAILED)

    def _run_unmutated(self, items: list[pytest.Item]) -> coverage.CoverageData:
        include = [str(file) for file in {*self.files, *self.scope}]
        tracer = coverage.Coverage(data_file=None, config_file=False, include=include)
        with tracer.collect():
            for item, following in zip(items, [*items[1:], None], strict=True):
                tracer.switch_context(item.nodeid)
                began = time.perf_counter()
                item.ihook.pytest_runtest_protocol(item=item, nextitem=following)
                self._seconds[item.nodeid] = time.perf_counter() - began
        return tracer.get_data()

    def _test_file(self, file: Path, config: pytest.Config) -> None:
        name = file.relative_to(config.rootpath)
        verdicts = {} if self.fresh else config.cache.get(f"mutation/{name}", {})
        tests_at = self._coverage.contexts_by_lineno(str(file))
        lines_run = Counter(test for tests in tests_at.values() for test in tests)
        mutants, killers, heading = mutants_of(file), list[str](), ""
        try:
            for mutant in mutants:
                if (survived := verdicts.get(mutant.key, [])) == _KILLED:
                    continue
                covering = {test for line in mutant.reached_by for test in tests_at.get(line, ())}
                if mutant.is_constant:
                    covering |= self._users_elsewhere(mutant)
                # First the tests that spend the largest share of their lines in this file.
                ranked = sorted(covering, key=lambda t: (-lines_run[t] / self._sizes[t], t))
                recent = [test for test in killers if test in covering]
                chosen = dict.fromkeys(recent + ranked[: self.max_tests or None])
                tests = [test for test in chosen if self._version(test) not in survived]
                if tests and (killer := self._first_failure(mutant, tests)):
                    self._require_passes_in_fork(killer)
                    verdicts[mutant.key] = _KILLED
                    killers = list(dict.fromkeys([killer, *killers]))[:5]
                    continue
                verdicts[mutant.key] = [*survived, *map(self._version, tests)]
                verdict = "survived" if covering else "not covered"
                # Survivors on one line share their heading, and the line as it was.
                start, plus, rest = f"{name}:{mutant.line}: {verdict}\n{mutant.diff()}".partition(
                    "\n  +"
                )
                print(f"  +{rest}" if start == heading else start + plus + rest, flush=True)
                heading = start
        finally:
            config.cache.set(f"mutation/{name}", verdicts)
        killed = sum(verdicts[mutant.key] == _KILLED for mutant in mutants)
        self.scores[name] = killed, len(mutants)

    def _users_elsewhere(self, constant: Mutant) -> set[str]:
        """Return the tests that run a line of another file that uses the imported constant."""
        module, tests = _module_at(constant.file), set[str]()
        for name in constant.name.split(", ") if module else ():
            files = {vars(each).get("__file__") for each in holders(module, name)}
            for file in self._coverage.measured_files().intersection(files - {str(constant.file)}):
                lines = Path(file).read_text().splitlines()
                for line, contexts in self._coverage.contexts_by_lineno(file).items():
                    if name in lines[line - 1]:
                        tests.update(contexts)
        return tests

    def _version(self, test: str) -> str:
        return hashlib.sha1(test.encode() + _digest(self._items[test].path)).hexdigest()[:12]

    def _require_passes_in_fork(self, test: str) -> None:
        """Stop if a test fails without a mutant too, because it would kill every one."""
        if test not in self._pass_in_fork and self._first_failure(None, [test]):
            pytest.exit(f"{test} fails when it runs alone in a fork, with no mutant.")
        self._pass_in_fork.add(test)

    def _first_failure(self, mutant: Mutant | None, tests: list[str]) -> str | None:
        """Return the test that fails, crashes or runs out of time in a fork with the mutant."""
        module: Any = mutant and _module_at(mutant.file)
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            status = _BROKEN
            try:
                if mutant:
                    mutant.apply(module, self._functions[str(mutant.file), mutant.name])
                status = _FAILED
                self._run_in_fork(tests, writer)
                status = 0
            finally:
                os._exit(status)
        os.close(writer)
        with os.fdopen(reader, "rb") as pipe:
            started = len(pipe.read())
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status == _BROKEN and mutant and not mutant.is_constant:  # A constant may divide by 0.
            raise RuntimeError(f"cannot apply {mutant.file}:{mutant.line}\n{mutant.diff()}")
        return tests[max(started - 1, 0)] if status else None

    def _run_in_fork(self, tests: list[str], progress: int) -> None:
        self._is_fork = True
        for stream in (1, 2):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
        memory = psutil.Process().memory_info().vms + _SPARE_MEMORY
        resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
        items: list[Any] = [self._items[test] for test in tests]
        for item, following in zip(items, [*items[1:], None], strict=True):
            os.write(progress, b".")
            # The limit is on CPU time, so that a busy machine kills no mutant.
            signal.setitimer(signal.ITIMER_PROF, 2 + 3 * self._seconds[item.nodeid])
            item.ihook.pytest_runtest_protocol(item=item, nextitem=following)


@functools.cache
def _digest(test_file: Path) -> bytes:
    """A hash of a test file, and of the support modules beside it."""
    support = sorted(set(test_file.parent.glob("*.py")) - set(test_file.parent.glob("test_*")))
    return hashlib.sha1(b"".join(file.read_bytes() for file in (test_file, *support))).digest()


@functools.cache
def _module_at(file: Path) -> Any:
    modules = (each for each in list(sys.modules.values()) if hasattr(each, "__dict__"))
    return next((each for each in modules if vars(each).get("__file__") == str(file)), None)
