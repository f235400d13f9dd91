"""The commands of docs/tutorial.md and docs/it-does-not-learn.md, run small and without Ray."""

import re
import shlex

import torch
from helpers import ROOT

import procgen_kit as pk

SMALL = {
    "stop.timesteps_total": 32,
    "config.horizon": 4,
    "config.num_envs_per_env_runner": 2,
    "config.train_batch_size": 16,
    "config.minibatch_size": 16,
}
FLAGS = [part for key, value in SMALL.items() for part in ("--set", f"{key}={value}")]
EXTRA = {
    "train": ["--in-process"],
    "rollout": ["--config", "{horizon: 4}"],
    "report": ["--no-clips"],
}


def commands(page):
    text = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.DOTALL))
    for line in text.replace("\\\n", "").splitlines():
        _, name, *arguments = shlex.split(re.sub(r"--episodes \d\d+", "--episodes 4", line))
        if name in ("check", "train") and "-f" in arguments:
            arguments += FLAGS
        # The tests of the viewer and of reports cover these, which block or take seconds.
        if name != "watch" and "--figures" not in arguments:
            yield [name, *arguments, *EXTRA.get(name, [])]


def test_the_pages_run_from_start_to_finish(cli, workspace, monkeypatch, capsys):
    monkeypatch.setenv("PROCGEN_KIT_NO_MLFLOW", "1")
    monkeypatch.chdir(workspace)
    for command in commands("docs/tutorial.md"):
        cli(*command)
        if command[0] == "eject":
            model = workspace / "models/first_net.py"
            model.write_text(model.read_text().replace("nn.ReLU()", "nn.GELU()"))
            pk.use_workspace(workspace)  # As the next command's process would.
    assert len(list(workspace.glob("out/first/*/*/result.json"))) == 1
    assert len(list(workspace.glob("out/videos/*.mp4"))) == 2
    assert len(pk.final_scores(pk.load_results("out/sweep"))) == 4
    assert "lr=0.0003" in (workspace / "out/report.html").read_text()
    layers = list(pk.load_agent("out/first-net").policy.modules())
    assert any(isinstance(layer, torch.nn.GELU) for layer in layers)
    assert any(getattr(layer, "out_channels", 0) == 24 for layer in layers)

    page = (ROOT / "docs/tutorial.md").read_text()
    (script,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    exec(script.replace("overrides=overrides", f"overrides=overrides | {SMALL}"), names := {})
    assert "Evaluation(20 episodes" in capsys.readouterr().out
    assert names["result"]["timesteps_total"] == 32

    for command in commands("docs/it-does-not-learn.md"):
        cli(*command)
    assert pk.load_results("out/random", settings=["run"])["run"].tolist() == ["RandomPolicy"]
