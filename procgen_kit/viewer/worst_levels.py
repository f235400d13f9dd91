"""An evaluation's levels, ranked from the lowest return."""

import json
import math
from collections.abc import Generator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from procgen_kit.errors import InputError
from procgen_kit.viewer.episode import Episode
from procgen_kit.viewer.pictures import data_url
from procgen_kit.viewer.players import LAST_LEVEL, Player

_SHOWN = 20


@dataclass(frozen=True)
class LevelScore:
    game: str
    level: int
    returns: list[float]
    """One for each agent. The first decides the rank."""
    length: int
    picture: str | None = None
    """The first agent's last frame, as a data URL."""


def summarize(scores: Sequence[LevelScore], game: str) -> dict[str, Any]:
    """Return the number of scores in `game`, each agent's mean return, and the worst levels."""
    own = sorted((each for each in scores if each.game == game), key=lambda each: each.returns[0])
    columns = zip(*(each.returns for each in own), strict=True)
    means = [sum(column) / len(column) for column in columns]
    return {"count": len(own), "means": means, "worst": list(map(asdict, own[:_SHOWN]))}


def score_levels(
    players: Sequence[Player], game: str, levels: range, seed: int
) -> Generator[LevelScore | None, None, None]:
    """Play each level as the page shows it. Yields None after each step, so that it can wait."""
    for level in levels:
        returns, length, picture = list[float](), 0, None
        for player in players:
            with closing(Episode(player, game, level, seed, details=False)) as episode:
                while not episode.ending:
                    episode.step()
                    yield None
                if not returns:
                    length, picture = len(episode), data_url(episode.render())
                returns.append(episode.moments[-1].total)
        yield LevelScore(game, level, returns, length, picture)


def read_scores(file: Path, games: Sequence[str]) -> list[LevelScore]:
    """Read the episodes that `rollout --json` wrote. They must be of the page's `games`."""
    try:
        summary = json.loads(file.read_text())
        scores = [
            LevelScore(
                str(row.get("game") or summary.get("game", games[0])),
                int(row["level_seed"]),
                [float(row["return"])],
                int(row["length"]),
            )
            for row in summary["episodes"]
        ]
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        scores = []
    valid = (0 <= each.level <= LAST_LEVEL and math.isfinite(each.returns[0]) for each in scores)
    if not (scores and all(valid)):
        raise InputError(f"{file} lists no Procgen episodes as `rollout --json` writes them.")
    if not any(each.game in games for each in scores):
        raise InputError(f"{file} is of {scores[0].game}, but this shows {', '.join(games)}.")
    return scores
