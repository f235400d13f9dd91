"""`pretrained:GAME`, on an agent that the tests ship themselves."""

import json

import pytest
import torch
from helpers import experiment, write, write_experiments

import procgen_kit as pk
from benchmarks.competition import figures, shipping
from procgen_kit.checkpoints import pretrained
from procgen_kit.checkpoints.search import find_checkpoint
from procgen_kit.environments import audit
from procgen_kit.errors import InputError
from procgen_kit.grading.scoring import score
from procgen_kit.reports import page_plots
from procgen_kit.reports.comparison import Comparison
from procgen_kit.reports.runs import find_runs

MODEL = {"custom_model": "impala_cnn_compact", "channels": [4, 4], "hidden_size": 8}
CONFIG = {"model": MODEL, "train_batch_size": 128, "num_epochs": 1, "minibatch_size": 128}


def bossfight(top=None, env_config=(), **config):
    config = CONFIG | {"env_config": {"env_name": "bossfight", **dict(env_config)}, **config}
    return experiment("procgen_env_wrapper", stop={"timesteps_total": 512}, top=top, **config)


@pytest.fixture(scope="module")
def graded(tmp_path_factory):
    """A run folder with its score, and the file that `grade --json` would write beside it."""
    root = tmp_path_factory.mktemp("graded")
    with pk.Trainer(bossfight(), seed=3, local_dir=root) as trainer:
        trainer.train()
    run = (checkpoint := find_checkpoint(root, print)).folder.parent
    write(run / "score.json", json.dumps(scores := score(checkpoint, 2)))
    record = json.loads((run / "run.json").read_text())
    record["launches"][0] |= {"commit": "c" * 40, "uncommitted_changes": False}
    write(run / "run.json", json.dumps(record))
    scores |= {"mean_return_standard_error": 0.5, "runs": [{"folder": str(run)}]}
    write(root / "grade.json", json.dumps({"episodes": 2, "games": {"bossfight": scores}}))
    return root


@pytest.fixture
def agents(graded, tmp_path, monkeypatch):
    monkeypatch.setattr(pretrained, "FOLDER", folder := tmp_path / "agents")
    shipping.ship(graded / "grade.json", "bossfight", folder / "bossfight")
    return folder


def test_the_shipped_agent_is_the_graded_one_without_its_paths(graded, agents):
    torch.testing.assert_close(
        pk.load_agent("pretrained:bossfight").weights(), pk.load_agent(graded).weights()
    )
    card = pretrained.cards()["bossfight"]
    assert (card.seed, card.commit, card.timesteps_total) == (3, "c" * 40, 512)
    assert not [file for file in agents.rglob("*.json") if str(graded) in file.read_text()]


def test_a_learning_curve_weighs_each_episode_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(shipping, "_POINTS", 3)
    keys = ("timesteps_total", "episodes_this_iter", "episode_reward_mean_this_iter")
    rows = [(10, 1, 8), (20, 3, 4), (30, 0, None), (40, 0, None), (50, 0, None), (60, 2, 7)]
    lines = (json.dumps(dict(zip(keys, row, strict=True))) + "\n" for row in rows)
    write(tmp_path / "result.json", "".join(lines))
    assert shipping.learning_curve(tmp_path) == {20: 5, 60: 7}


def test_the_training_return_is_that_of_the_last_tenth(agents):
    curve = {85: 100, 90: 100, 95: 2, 100: 4}
    card = pretrained.cards()["bossfight"].model_copy(update={"learning_curve": curve})
    assert card.training_return == 3


def test_the_commands_take_it_and_leave_its_folder_alone(agents, cli, tmp_path):
    files = sorted(agents.rglob("*"))
    cli("rollout", "pretrained:bossfight", "--episodes", 2, "--json", tmp_path / "scores.json")
    assert len(json.loads((tmp_path / "scores.json").read_text())["episodes"]) == 2
    cli("collect", "pretrained:bossfight", "--episodes", 1, "--out", tmp_path / "data")
    assert list((tmp_path / "data").rglob("metadata.json"))
    assert sorted(agents.rglob("*")) == files


def test_a_run_starts_from_it_and_records_it_by_name(agents, tmp_path):
    values = bossfight(policy_from="pretrained:bossfight", lr=0)
    with pk.Trainer(values, local_dir=tmp_path / "run") as trainer:
        trainer.train()
    tuned = pk.load_agent(tmp_path / "run")
    torch.testing.assert_close(tuned.weights(), pk.load_agent("pretrained:bossfight").weights())
    assert tuned.trained_as.config.policy_from == "pretrained:bossfight"


@pytest.mark.parametrize(
    ("use", "cause"),
    [
        (lambda: pk.load_agent("pretrained:bosfight"), "Did you mean 'bossfight'"),
        (lambda: pk.load_agent("pretrained:../agents/bossfight"), "no pretrained agent for"),
        (lambda: pk.load_agent("pretrained:bossfight", best=True), "best is not shipped"),
        (lambda: pk.Trainer.restore("pretrained:bossfight"), "no training state.*policy_from"),
        (lambda: pk.Trainer(bossfight({"restore": "pretrained:bossfight"})), "no training state"),
    ],
)
def test_what_it_cannot_do_is_explained(agents, use, cause):
    with pytest.raises(InputError, match=cause):
        use()


@pytest.mark.parametrize("key", ["policy_from", "encoder_from"])
def test_a_grade_refuses_a_file_that_starts_from_it(agents, cli, tmp_path, key):
    file = write_experiments(tmp_path, mine=bossfight(**{key: "pretrained:bossfight"}))
    said = cli("grade", "-f", file, "--games", "bossfight", "--local-dir", tmp_path, status=2)
    assert "starts from nothing" in " ".join(said.stderr.split())


def test_a_graded_runs_own_code_cannot_load_it(agents, tmp_path):
    (run := write(tmp_path / "grade" / audit.MARKER, "{}").with_name("run")).mkdir()
    audit.join(run)
    try:
        with pytest.raises(InputError, match="starts from nothing"):
            pk.load_agent("pretrained:bossfight")
    finally:
        audit.join(None)


@pytest.mark.parametrize(("levels", "is_shown"), [(0, True), (200, False)])
def test_a_report_shows_it_beside_runs_of_the_same_setting(agents, cli, tmp_path, levels, is_shown):
    values = bossfight(env_config={"num_levels": levels})
    with pk.Trainer(values, seed=0, local_dir=tmp_path / "run") as trainer:
        trainer.train()
    cli("report", tmp_path / "run", "--no-clips", "--out", page := tmp_path / "report.html")
    assert ("Reference: the pretrained agents" in page.read_text()) == is_shown
    lines = page_plots._curves(Comparison(find_runs([tmp_path / "run"]))).axes[0].lines
    drawn = [dict(line.get_xydata()) for line in lines if line.get_linestyle() == "-."]
    assert drawn == [pretrained.cards()["bossfight"].learning_curve] * is_shown


def test_the_figures_average_only_groups_that_are_whole(agents, tmp_path):
    card = pretrained.cards()["bossfight"].model_copy(update={"normalized_return": 0.5})
    table = figures.table(dict.fromkeys(figures.ROUND_2_GAMES, card))
    (mean,) = [line for line in table.splitlines() if "**" in line]
    assert mean.startswith("| **The six of Round 2, normalised** | | 0.50 |")
    assert "| 0.34 |" in mean  # OpenAI's PPO after 8M steps.
    figures.plot(pretrained.cards(), tmp_path / "plot.png")
    figures.clip(pretrained.cards(), tmp_path / "clip.gif")
    assert figures.Image.open(tmp_path / "clip.gif").n_frames > 50


def test_the_table_gives_the_steps_of_a_run_that_the_time_limit_stopped(agents):
    card = pretrained.cards()["bossfight"]
    steps = {"maze": 5_734_400, "ninja": 8_000_000}
    cards = {game: card.model_copy(update={"timesteps_total": n}) for game, n in steps.items()}
    names = [row.split("|")[1].strip() for row in figures.table(cards).splitlines()[2:]]
    assert names == ["maze (5.7M steps)", "ninja"]
