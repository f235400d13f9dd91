"""A session as the JSON messages from which the page draws itself."""

import math
from typing import Any

import numpy as np

from procgen_kit.viewer.episode import Episode, Moment
from procgen_kit.viewer.keyboard import key_meanings
from procgen_kit.viewer.pictures import data_url, from_png, to_png
from procgen_kit.viewer.saliency import saliency
from procgen_kit.viewer.session import Session
from procgen_kit.viewer.worst_levels import summarize

_CELLS_WHILE_PLAYING, _CELLS_WHEN_PAUSED = 8, 16


class View:
    """Remembers what one connection was sent, so that each message has only what changed."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._sent: dict[str, Any] = {}
        self._drawn: dict[int, tuple[Moment, str | None, int]] = {}
        self._charted: dict[int, list[Moment]] = {}

    def changes(self) -> dict[str, Any]:
        """Return the next message, which is empty if nothing has changed."""
        session = self._session
        state = {
            "setup": self._setup(),
            "game": session.game,
            "level": session.level,
            "cursor": session.cursor,
            "playing": session.is_playing,
            "live": session.is_live,
            "speed": session.speed,
            "saliency": session.saliency,
            "human": session.human,
            "panels": [self._panel(episode) for episode in session.episodes],
            "evaluation": summarize(session.scores, session.game) | {"left": session.levels_left},
        }
        state = _finite(state)
        message = {key: new for key, new in state.items() if self._sent.get(key, ...) != new}
        self._sent = state
        panels = list(enumerate(session.episodes))
        extras = {
            "series": [each for panel in panels if (each := self._series(*panel))],
            "pictures": [each for panel in panels if (each := self._picture(*panel))],
            "messages": session.messages,
        }
        session.messages = []
        return message | {key: _finite(each) for key, each in extras.items() if each}

    def _setup(self) -> dict[str, Any]:
        session, first = self._session, self._session.setup.players[0]
        players = [
            {
                "name": episode.player.name,
                "detail": episode.player.detail,
                "isAgent": episode.player.agent is not None,
                "takesKeys": episode.player.takes_keys,
                "actions": episode.player.action_names,
                "saliency": episode.saliency_kinds,
            }
            for episode in session.episodes
        ]
        return {
            "players": players,
            "games": session.setup.games,
            "mode": first.env_config.get("distribution_mode"),
            "levelWord": "Level" if first.has_levels else "Seed",
            "keys": key_meanings(session.game),
            "dataset": str(session.setup.dataset(session.game)),
        }

    def _moment(self, episode: Episode) -> Moment:
        return episode.moments[min(self._session.cursor, len(episode))]

    def _panel(self, episode: Episode) -> dict[str, Any]:
        moment, names = self._moment(episode), episode.player.action_names
        action = None
        if names and moment.action is not None:
            action = int(moment.action[0] - getattr(episode.player.action_space, "start", 0))
        return {
            "length": len(episode),
            "ending": episode.ending,
            "saved": episode.is_saved,
            "action": action,
            "probabilities": moment.probabilities,
            "actionValues": moment.action_values,
        }

    def _series(self, panel: int, episode: Episode) -> dict[str, Any] | None:
        """Return the charts' points from the first that the page lacks or has wrong."""
        before, moments = self._charted.get(panel, []), episode.moments
        start = min(len(before), len(moments))
        while start and before[start - 1] is not moments[start - 1]:
            start -= 1
        if start == len(before) == len(moments):
            return None
        self._charted[panel] = list(moments)
        points = [
            [moments[at].value, moments[at].total, at > 0 and moments[at - 1].is_human]
            for at in range(start, len(moments))
        ]
        return {"panel": panel, "start": start, "points": points}

    def _picture(self, panel: int, episode: Episode) -> dict[str, Any] | None:
        session, moment = self._session, self._moment(episode)
        kind = session.saliency if session.saliency in episode.saliency_kinds else None
        is_moving = session.is_playing and session.cursor <= len(episode)
        cells = 0 if not kind else _CELLS_WHILE_PLAYING if is_moving else _CELLS_WHEN_PAUSED
        before = self._drawn.get(panel)
        if before and before[0] is moment and before[1:] == (kind, cells):
            return None
        self._drawn[panel] = moment, kind, cells
        frame, heat = moment.frame, None
        if kind and moment.agent:
            image = moment.observation[0]
            scores = saliency(moment.agent, image, kind, cells)
            heat = np.round(scores.astype(float) / (scores.max() or 1), 2).tolist()
            if from_png(frame).shape[:2] != image.shape[:2]:  # The map is of the observation.
                frame = to_png(image[..., -3:] if image.shape[2] % 3 == 0 else image[..., -1])
        return {"panel": panel, "frame": data_url(frame), "heat": heat}


def _finite(value: Any) -> Any:
    """Replace NaN and infinity, which JSON lacks, with None."""
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_finite, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value
