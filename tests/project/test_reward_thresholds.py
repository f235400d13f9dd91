"""The record and the tables of `benchmarks.reward_thresholds`."""

import json

import pytest
from helpers import ROOT, write

from benchmarks import reward_thresholds as tool
from procgen_kit.training.trainer import Trainer


def experiment_in(root, threshold=5, folder="policy_gradient", name="tiny"):
    config = {"train_batch_size": 64, "minibatch_size": 64, "num_epochs": 1}
    config |= {"num_env_runners": 2, "model": {"fcnet_hiddens": [4]}}
    stop = {"episode_reward_mean": threshold, "timesteps_total": 64}
    values = {"env": "CartPole-v1", "run": "PPO", "stop": stop, "config": config}
    write(root / f"experiments/{folder}/{name}.yaml", json.dumps({name: values}))
    return next(each for each in tool.with_thresholds(root) if each.name == name)


def row_of(experiment, seed, outcome):
    row = {"experiment": experiment.name, "recipe": experiment.recipe, "seed": str(seed)}
    return row | dict(zip(tool.COLUMNS[3:], (outcome, "2048", "4.5", "21", "abc"), strict=True))


def test_every_family_has_a_page_that_lists_its_experiments():
    experiments = tool.with_thresholds()
    for each in experiments:
        table = (tool.PAGES / each.page).read_text().split(tool.BEGIN)[1].split(tool.END)[0]
        assert f"[{each.name}]" in table
    families = {path.parent.name.replace("_", "-") for path in ROOT.glob("algorithms/*/*.py")}
    assert {each.page for each in experiments} == {f"{x}.md" for x in families - {"examples"}}


@pytest.mark.parametrize(("threshold", "outcome"), [(5, "passed"), (400, "missed")])
def test_a_run_is_judged_by_its_return_when_its_budget_ends(threshold, outcome, tmp_path):
    row = tool.train(experiment_in(tmp_path, threshold), 100)
    assert (row["outcome"], row["steps"], row["seed"]) == (outcome, "64", "100")


def test_a_run_that_raises_counts_as_failed(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "step", lambda _: 1 / 0)
    assert tool.train(experiment_in(tmp_path), 100)["outcome"] == "error"


def test_recorded_runs_are_not_trained_again(tmp_path):
    experiment, record = experiment_in(tmp_path), tmp_path / "record.csv"
    rows = [row_of(experiment, 100, "missed")]
    for row in (dict(zip(tool.COLUMNS, tool.COLUMNS, strict=True)), *rows):
        tool.append(record, row)
    tool.train_missing([experiment], [100], record, jobs=1, keep=None)
    assert tool.read(record) == rows


def test_only_the_families_with_runs_get_new_tables(tmp_path):
    ran, other = experiment_in(tmp_path), experiment_in(tmp_path, 5, "q_learning", "other")
    old = f"Above\n{tool.BEGIN}Release 1\n{tool.END}Below\n"
    pages = [write(tmp_path / each.page, old) for each in (ran, other)]
    rows = [row_of(ran, 100, "passed"), row_of(ran, 101, "missed")]
    tool.write_pages([ran, other], rows, tmp_path)
    text = pages[0].read_text()
    assert "| PPO | 21 | 5 | 2,048 | **missed**: 4.5 at 2,048 | not run | 1 of 2 |" in text
    assert (text[:6], text[-6:]) == ("Above\n", "Below\n")
    assert "Release 1" not in text
    assert pages[1].read_text() == old


def test_a_changed_file_drops_its_earlier_runs_and_says_so(tmp_path):
    rows = [row_of(experiment_in(tmp_path), 100, "missed")]
    changed = experiment_in(tmp_path, 6)
    assert changed.runs(rows) == {}
    text = tool.table([changed], [100], [*rows, row_of(changed, 100, "passed")])
    assert "tiny.yaml) † | PPO | 21 | 6 | 2,048 | 1 of 1 |" in text
