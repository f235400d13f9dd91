"""The mutation command mutates the mathematics, and nothing else."""

import runpy
import subprocess
import sys

import pytest
from helpers import ROOT, write

pytest.importorskip("cosmic_ray")

from benchmarks.mutation.mutants import mutants_of

SOURCE = """
    SCALE = 2


    class LossConfig:
        clip: float = 0.2


    class Base:
        def loss(self, x):
            return x


    class Loss(Base):
        @staticmethod
        def target(reward: int | float, value, steps=1):
            if steps < 1:
                raise ValueError(f"{steps + 1}")
            return reward + value.detach()

        def loss(self, x):
            x = super().loss(x + 1)
            return SCALE * x
"""


@pytest.fixture
def file(tmp_path):
    return write(tmp_path / "loss.py", SOURCE)


def test_options_annotations_and_validation_are_left_out_and_mechanisms_are_removed(file):
    changes = {mutant.diff().partition("\n  + ")[2] for mutant in mutants_of(file)}
    assert changes == {
        "SCALE = 3",
        *("return reward - value.detach()", "return reward + value"),
        *("return reward", "return value.detach()"),
        *(f"x = super().loss({each})" for each in ("x - 1", "x + 2", "x", "1")),
        *("pass", "return SCALE / x", "return SCALE", "return x"),
    }


def test_a_mutant_takes_effect_in_the_process_and_not_in_the_file(file):
    source, found = file.read_text(), []
    for mutant in mutants_of(file):
        if mutant.name == "Loss.loss":
            kind = runpy.run_path(str(file))["Loss"]
            mutant.apply(None, [kind.loss])
            found.append(kind().loss(4))
    assert sorted(found) == [0.4, 2, 2, 5, 6, 8, 8, 12]
    assert file.read_text() == source


def test_mutants_reach_a_module_that_was_imported_and_frozen_before_the_tests_ran(file, tmp_path):
    write(tmp_path / "pytest.ini", "[pytest]")
    test = """
        import gc
        from loss import Loss
        gc.freeze()

        def test_loss():
            assert Loss().loss(4) == 10
    """
    write(tmp_path / "test_loss.py", test)
    script = f"""
        import pathlib, sys, pytest
        sys.path.append({str(ROOT)!r})
        from benchmarks.mutation.runner import MutationRun
        run = MutationRun([pathlib.Path("loss.py").resolve()], [], 0, True)
        pytest.main(["-qs", "--disable-plugin-autoload"], plugins=[run])
        print(*run.scores.values())
    """
    command = [sys.executable, write(tmp_path / "run.py", script)]
    output = subprocess.check_output(command, cwd=tmp_path, text=True)
    assert output.splitlines()[-1] == "(9, 13)"  # No test calls `target`, which has four.
