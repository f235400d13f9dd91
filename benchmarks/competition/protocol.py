"""What was fixed before the first graded run."""

from procgen_kit.games.facts import GAMES

RECIPE, SEED = "experiments/competition.yaml", 2020
TUNING_GAMES = ("starpilot", "fruitbot", "miner", "chaser", "plunder", "heist")
ROUND_2_GAMES = ("bigfish", "chaser", "coinrun", "miner", "plunder", "starpilot")
GAMES_IN_ORDER = (*ROUND_2_GAMES, *(game for game in GAMES if game not in ROUND_2_GAMES))
