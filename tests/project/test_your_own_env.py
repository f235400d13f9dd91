"""The code blocks of docs/your-own-env.md, from the env's file to ONNX Runtime."""

import re
import shlex

import numpy as np
import pytest
import torch
from helpers import ROOT, write

import procgen_kit as pk


def test_the_page_leads_to_a_masked_agent_in_onnx_runtime(workspace, cli, monkeypatch):
    pytest.importorskip("onnxruntime")
    page = (ROOT / "docs/your-own-env.md").read_text()
    env, experiment, commands, player = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:4]
    for text in (env, experiment):
        write(workspace / text.splitlines()[0].removeprefix("# "), text)
    monkeypatch.chdir(workspace)
    for line in commands.splitlines():
        shorter = ["--set", "stop.timesteps_total=512"] if " train " in line else []
        cli(*shlex.split(line)[1:], *shorter)

    agent, names = pk.load_agent("results"), {}
    assert any(isinstance(layer, torch.nn.Conv2d) for layer in agent.policy.modules())
    exec(env.partition("@register_env")[0] + player, names)
    warehouse = names["Warehouse"]()
    for seed in range(20):
        seen, _ = warehouse.reset(seed=seed)
        action = names["act"](seen, mask := warehouse.action_masks())
        batch = {key: np.array([value]) for key, value in (seen | {"action_mask": mask}).items()}
        assert action == agent.act(batch, deterministic=True)[0]
        warehouse.step(action)  # It asserts that the move is legal.
