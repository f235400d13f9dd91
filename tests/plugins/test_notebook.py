import nbclient
import nbformat
from helpers import SMALL_PPO, write

IMPORTS = """
import sys
import models
import procgen_kit as pk
assert "torch" not in sys.modules
from algorithms.policy_gradient.ppo import PPO
from procgen_kit.api import register_algorithm
"""
VARIANT = """
@register_algorithm("Mine")
class Mine(PPO):
    def learn(self, batch):
        return super().learn(batch) | {{"edit": {edit}}}

with pk.Trainer({{"env": "CartPole-v1", "run": "Mine", "config": {config}}}, seed=0) as trainer:
    print("edit", int(trainer.step()["learners"]["default_policy"]["edit"]))
"""
CHECKS = """
assert len(pk.evaluate(trainer.agent, episodes=2).episodes) == 2
assert sys.modules["models"] is models and models.MINE
assert "ray" not in sys.modules
"""


def test_a_cell_runs_twice_and_again_after_an_edit(tmp_path, monkeypatch):
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / "jupyter"))
    write(tmp_path / "models.py", "MINE = True")
    variants = [VARIANT.format(edit=edit, config=SMALL_PPO) for edit in (1, 1, 2)]
    cells = list(map(nbformat.v4.new_code_cell, [IMPORTS, *variants, CHECKS]))
    notebook = nbformat.v4.new_notebook(cells=cells)
    nbclient.NotebookClient(
        notebook, kernel_name="python3", timeout=600, startup_timeout=300
    ).execute(cwd=str(tmp_path))
    printed = [
        "".join(out.text for out in cell.outputs if out.get("name") == "stdout")
        for cell in notebook.cells[1:4]
    ]
    assert printed == ["edit 1\n", "edit 1\n", "edit 2\n"]
