"""The graded agents that ship with the kit, which `pretrained:GAME` names."""

from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from procgen_kit.environments import audit
from procgen_kit.errors import InputError, suggest

FOLDER = Path(__file__).resolve().parents[1] / "agents"
"""Each game has a subfolder: a checkpoint without training state, and its `CARD`."""
CARD = "card.json"


class Card(BaseModel):
    """How a pretrained agent was trained and what it scored. Its checkpoint has the settings."""

    format_version: int = 1
    game: str
    recipe: str
    """The experiment file, as of `commit`."""
    commit: str
    seed: int
    timesteps_total: int
    time_total_s: float
    processor: str
    cpus: int
    episodes: int
    mean_return: float
    """Over the grade's `episodes`, with the recipe's rollout temperature."""
    standard_error: float
    normalized_return: float
    learning_curve: dict[int, float]
    """The mean training return since the previous entry, by game steps."""

    @property
    def training_return(self) -> float:
        """The mean of the learning curve over the last tenth of the run."""
        start = 0.9 * max(self.learning_curve)
        return fmean(value for steps, value in self.learning_curve.items() if steps > start)


def cards() -> dict[str, Card]:
    """Return the card of each pretrained agent, by its game."""
    files = sorted(FOLDER.glob(f"*/{CARD}"))
    return {file.parent.name: Card.model_validate_json(file.read_bytes()) for file in files}


def folder_of(game: str) -> Path:
    """Return the checkpoint folder of a game's agent. A run that is being graded is refused."""
    if audit.writer():
        raise InputError("by the rules a run starts from nothing, so it loads no pretrained agent.")
    games = sorted(file.parent.name for file in FOLDER.glob(f"*/{CARD}"))
    if game not in games:
        raise InputError(f"there is no pretrained agent for '{game}'.{suggest(game, games)}")
    return FOLDER / game
