"""What one browser tab is doing: its episodes, its place in them, and its commands."""

import random
import re
from collections.abc import Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, validate_call

from procgen_kit.errors import InputError, suggest
from procgen_kit.viewer.episode import Episode
from procgen_kit.viewer.keyboard import KEYS, Keyboard
from procgen_kit.viewer.players import LAST_LEVEL, Player
from procgen_kit.viewer.worst_levels import LevelScore, score_levels

COMMANDS = (
    *("open", "seek", "step", "play", "pause", "set_speed", "set_saliency"),
    *("take_over", "hand_back", "hold", "evaluate", "save"),
)
_LOOKAHEAD = 1000
"""Agents play this many steps beyond the one that is shown, which fills the timeline."""
_SHORT_LEVELS = 100_000
"""Random levels come from the first so many, whose numbers are easy to note down."""


@dataclass(frozen=True)
class Setup:
    """What the command line chose. All tabs share it."""

    players: list[Player]
    games: list[str]
    level: int | None = None
    seed: int = 0
    out: Path | None = None
    scores: list[LevelScore] = field(default_factory=list)

    def dataset(self, game: str) -> Path:
        """Return the folder in which episodes of `game` are saved."""
        return self.out or Path("data", re.sub(r"[^\w-]+", "-", game) + "-played")


class Session:
    """The methods named in `COMMANDS` are what the page can ask for."""

    def __init__(self, setup: Setup) -> None:
        self.setup, self.game = setup, setup.games[0]
        self.episodes: list[Episode] = []
        self.cursor, self.speed, self.is_playing = 0, 1.0, False
        self.saliency: str | None = None
        self.human = None if setup.players[0].agent else 0
        """The panel that the keyboard controls."""
        self.is_live = False
        """Whether the keys are choosing actions, as opposed to a replay of what they chose."""
        self.scores, self.levels_left = list(setup.scores), 0
        self.messages: list[dict[str, str]] = []
        self._keyboard, self._random = Keyboard(), random.Random()
        self._scoring: Generator[LevelScore | None, None, None] | None = None
        self.open(setup.level)

    @property
    def length(self) -> int:
        return max(map(len, self.episodes))

    @property
    def is_over(self) -> bool:
        """Whether the last frame is shown, of episodes that have all ended."""
        return self.cursor >= self.length and all(each.ending for each in self.episodes)

    def open(self, level: object = None, game: object = None) -> None:
        """Start a level from its first frame. Without `level`, draw one at random."""
        game = self.game if game is None else str(game)
        if game not in self.setup.games:
            raise InputError(f"There is no game '{game}'.{suggest(game, self.setup.games)}")
        if level is None:
            level = self._random.choice(self.setup.players[0].level_range[:_SHORT_LEVELS])
        if not re.fullmatch(r"[0-9]{1,10}", text := str(level).strip()) or int(text) > LAST_LEVEL:
            raise InputError(f"A level is a whole number from 0 to {LAST_LEVEL}, not '{text:.40}'.")
        opened = [Episode(each, game, int(text), self.setup.seed) for each in self.setup.players]
        for episode in self.episodes:
            episode.close()
        if game != self.game:
            self.evaluate(0)
        self.episodes, self.game, self.level = opened, game, int(text)
        self.cursor, self.is_playing, self.is_live = 0, self.human is None, False

    @validate_call
    def seek(self, step: int) -> None:
        self.pause()
        self.cursor = min(max(step, 0), self.length)

    @validate_call
    def step(self, by: int) -> None:
        """Pause, and move by some steps. Beyond the latest, agents take one more."""
        if by > 0 and self.cursor == self.length and self.human is None:
            self.advance()
        else:
            self.cursor += by
        self.seek(self.cursor)

    def play(self) -> None:
        if self.is_over:
            self.cursor = 0
        self.is_playing = True
        if self.human is not None and self.cursor == len(self.episodes[self.human]):
            self.is_live = not self.episodes[self.human].ending

    def pause(self) -> None:
        self.is_playing = self.is_live = False

    @validate_call
    def set_speed(self, speed: Annotated[float, Field(ge=0.1, le=16)]) -> None:
        self.speed = speed

    @validate_call
    def set_saliency(self, kind: Literal["policy", "value"] | None) -> None:
        self.saliency = kind

    @validate_call
    def take_over(self, panel: NonNegativeInt) -> None:
        """Give a panel to the keyboard. The game waits for the first key."""
        episode = self.episodes[panel]
        if not episode.player.takes_keys:
            raise InputError("The keyboard cannot control this env.")
        self.human, self.speed = panel, 1
        self.seek(min(self.cursor, len(episode)))

    def hand_back(self) -> None:
        """Let the agent go on from the step that is shown."""
        if self.human is None or not (episode := self.episodes[self.human]).player.agent:
            return
        if any(moment.is_human for moment in episode.moments[self.cursor :]):
            episode.rewind(self.cursor)
        self.human, self.is_live, self.is_playing = None, False, True

    @validate_call
    def hold(self, keys: list[str]) -> None:
        """Note which keys are down. A new one starts live play from the step that is shown."""
        is_new = self._keyboard.hold([key for key in keys if key in KEYS])
        if is_new and self.human is not None and not self.is_live:
            episode = self.episodes[self.human]
            if self.cursor < len(episode):
                episode.rewind(self.cursor)
            self.is_live = not episode.ending
            self.is_playing |= self.is_live
        if not self.is_live:
            self._keyboard.forget_taps()

    @validate_call
    def evaluate(self, levels: Annotated[int, Field(ge=0, le=10_000)]) -> None:
        """Begin to score the first so many levels in the background. 0 stops that."""
        if self._scoring:
            self._scoring.close()
        self._scoring, self.levels_left = None, 0
        if levels and self.setup.players[0].agent:
            chosen = self.setup.players[0].level_range[:levels]
            self.scores = [each for each in self.scores if each.game != self.game]
            self._scoring = score_levels(self.setup.players, self.game, chosen, self.setup.seed)
            self.levels_left = len(chosen)

    @validate_call
    def save(self, panel: NonNegativeInt) -> None:
        """Add a panel's episode to the data set."""
        from procgen_kit.viewer.saving import save_episode  # Minari is slow to import.

        episode, folder = self.episodes[panel], self.setup.dataset(self.game)
        if episode.is_saved or not len(episode):
            raise InputError("This episode is saved already." if len(episode) else "Play first.")
        self.pause()
        count = save_episode(folder, episode.player, self.game, episode.trajectory())
        episode.is_saved = True
        self.tell(f"Saved {len(episode):,} steps as episode {count:,} of {folder}")

    def tell(self, text: str, kind: str = "note") -> None:
        self.messages.append({"text": text, "kind": kind})

    def advance(self) -> None:
        """Show the next step, playing it first where it is new. Pause where there is none."""
        if self.human is not None and self.cursor >= len(own := self.episodes[self.human]):
            if self.is_live:
                own.step(self._keyboard.next_action(own.player.action_names))
            elif not own.ending:
                self.pause()
                return
        for panel, episode in enumerate(self.episodes):
            while panel != self.human and len(episode) <= self.cursor and not episode.ending:
                episode.step()
        self.cursor = min(self.cursor + 1, self.length)
        has_lost_control = self.is_live and self.episodes[self.human or 0].ending
        if self.is_over or has_lost_control:
            self.pause()

    def work(self) -> bool:
        """Take one step of the agents' lookahead or of the evaluation. Return False if idle."""
        waiting = [
            episode
            for panel, episode in enumerate(self.episodes)
            if panel != self.human
            and not episode.ending
            and len(episode) < self.cursor + _LOOKAHEAD
        ]
        if waiting:
            min(waiting, key=len).step()
        elif self._scoring and self.levels_left:
            if score := next(self._scoring):
                self.scores.append(score)
                self.levels_left -= 1
        else:
            return False
        return True

    def close(self) -> None:
        self.evaluate(0)
        for episode in self.episodes:
            episode.close()
