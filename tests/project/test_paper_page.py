"""docs/from-a-loss-to-a-paper.md, run small from its own code blocks."""

import re
import shlex

from helpers import ROOT, write

PAGE = (ROOT / "docs/from-a-loss-to-a-paper.md").read_text()
SMALL = [
    "stop.timesteps_total=64",
    "config.horizon=8",
    "config.model={custom_model: mlp, fcnet_hiddens: [4]}",
    "config.num_gpus_per_learner=0",
    "config.num_envs_per_env_runner=2",
    "config.train_batch_size=32",
    "config.minibatch_size=32",
]


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def test_the_page_leads_from_a_loss_to_figures_and_a_table(cli, workspace, monkeypatch):
    monkeypatch.chdir(workspace)
    (loss, plot), (ablation,) = blocks("python"), blocks("yml")
    for text in (loss, ablation):
        write(workspace / text.splitlines()[0].removeprefix("# "), text)
    train, slurm, report = (
        shlex.split(text.replace("\\\n", "").splitlines()[0].partition(" > ")[0])[1:]
        for text in blocks("sh")
    )
    small = [part for change in SMALL for part in ("--set", change)]
    assert "--array=0-11\n" in cli(*slurm, *small).stdout
    cli(*" ".join(train).replace(" -s 3", "").split(), "--in-process", *small)
    cli(*report)
    exec(plot, names := {})

    for file in [*re.findall(r"\{(.+)\}", blocks("latex")[0]), "paper/z-loss.pdf"]:
        assert (workspace / file).stat().st_size
    scores = (workspace / "paper/scores.tex").read_text()
    assert all(word in scores for word in ("PPO with z-loss", "bigfish", "starpilot", "IQM"))
    last = names["table"].query("timesteps_total == 64")
    z_losses = last.pivot_table(names["metric"], ["game", "seed"], "method", observed=True)
    assert z_losses.shape == (4, 2)
    assert (z_losses["PPO"] != z_losses["PPO with z-loss"]).all()
