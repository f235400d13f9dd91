"""The pretrained agents that the package holds."""

import re

import pytest
import torch

import procgen_kit as pk
from benchmarks.competition import figures
from benchmarks.competition.protocol import RECIPE, SEED
from procgen_kit.checkpoints import pretrained
from procgen_kit.loading.trials import load_trials

CARDS = pretrained.cards()
EPISODES = 8


@pytest.mark.parametrize("game", CARDS)
def test_each_plays_about_as_well_as_its_card_says(game):
    card = CARDS[game]
    torch.manual_seed(0)
    played = pk.evaluate(pk.load_agent(f"pretrained:{game}"), episodes=EPISODES, seed=0)
    error = card.standard_error * (card.episodes / EPISODES) ** 0.5
    one_lost_episode = card.mean_return / EPISODES  # A perfect grade has no standard error.
    tolerance = max(4 * error, one_lost_episode)
    assert played.mean_return == pytest.approx(card.mean_return, abs=tolerance)


@pytest.mark.parametrize("game", CARDS)
def test_each_was_trained_by_the_recipe_as_it_stands(game):
    (recipe,) = load_trials(figures.ROOT / RECIPE)
    trained = pk.load_agent(f"pretrained:{game}").trained_as
    ignored = {"seed", "env_config", "evaluation_config"}
    assert trained.config.model_dump(exclude=ignored) == recipe.config.model_dump(exclude=ignored)
    assert (trained.game, trained.config.seed, CARDS[game].episodes) == (game, SEED, 1000)


def test_they_are_small_and_name_no_path():
    files = [file for file in pretrained.FOLDER.rglob("*") if file.is_file()]
    assert 0 < sum(file.stat().st_size for file in files) <= 30e6
    texts = [file.read_text() for file in files if file.suffix == ".json"]
    assert not re.search(r'"[/~]', "".join(texts))


@pytest.mark.parametrize("page", figures.PAGES, ids=lambda page: page.name)
def test_the_pages_show_their_scores(page):
    assert figures.table(CARDS) + "\n\n" in page.read_text()
