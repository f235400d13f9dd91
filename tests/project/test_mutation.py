"""The mutation command mutates the mathematics, and nothing else."""

import runpy

import pytest
from helpers import write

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
