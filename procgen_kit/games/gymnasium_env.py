"""One game as a Gymnasium env."""

import json
from typing import Any

import gymnasium
import numpy as np

from procgen_kit.errors import InputError
from procgen_kit.games.facts import FRAMES_PER_SECOND, NUM_ACTIONS
from procgen_kit.games.gymnasium_arguments import checked_actions, game_options, reset_options
from procgen_kit.games.options import level_count
from procgen_kit.games.vector import Frames, ProcgenEnvs

STATE_FORMAT_VERSION = 1
INFO_KEYS = ("level_seed", "prev_level_seed", "prev_level_complete")
_ONLY = np.arange(1)


class ProcgenEnv(gymnasium.Env[Frames, Any]):
    """`gymnasium.make("procgen_kit:procgen-coinrun-v0")`.

    Each episode is played in a fresh pool, where it depends on nothing but its level and actions.
    Those are what a saved state holds, since EnvPool cannot save a game.

    Args:
        render_mode: `rgb_array` or None.
        rand_seed: Seeds the levels until `reset` is given a seed.
        num_threads: Accepted as in OpenAI's package. One env uses one thread at most.
        **options: Those of OpenAI's package, such as `distribution_mode` and `num_levels`.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": FRAMES_PER_SECOND}

    def __init__(
        self,
        render_mode: str | None = None,
        rand_seed: int | None = None,
        num_threads: int = 1,
        **options: Any,
    ) -> None:
        self.options, self.render_mode = game_options(options, render_mode), render_mode
        self._game = ProcgenEnvs(self.options, [0], threads=1)
        self.observation_space = self._game.observation_space
        self.action_space = self._game.action_space
        self._level: int | None = None
        self._actions: list[int] = []
        self._frame: Frames | None = None
        self._needs_reset = True
        super().reset(seed=rand_seed)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Frames, dict[str, Any]]:
        """Begin an episode, on `options["level_seed"]` if that is given."""
        (level,) = reset_options(options, "level_seed")
        super().reset(seed=seed)
        if level is None and self.options.distribution_mode != "exploration":
            level = self.options.start_level + self.np_random.integers(level_count(self.options))
        frame = self._begin(level)
        assert self._game._meter.level_seeds is not None
        return frame, {"level_seed": int(self._game._meter.level_seeds[0])}

    def step(self, action: Any) -> tuple[Frames, float, bool, bool, dict[str, Any]]:
        if self._needs_reset:
            raise gymnasium.error.ResetNeeded("No episode is in progress. Call reset.")
        actions = checked_actions(action, 1)
        step = self._game.simulate(actions, _ONLY)
        self._actions.append(int(actions[0]))
        terminated, truncated = bool(step.terminated[0]), bool(step.truncated[0])
        self._needs_reset = terminated or truncated
        frame = self._frame = step.observations[0]
        info = {key: int(step.info[key][0]) for key in INFO_KEYS}
        return frame.copy(), float(step.rewards[0]), terminated, truncated, info

    def render(self) -> Any:
        """Return the current 64 by 64 frame, if there is a `render_mode`."""
        return self._frame.copy() if self.render_mode and self._frame is not None else None

    def close(self) -> None:
        self._game.close()
        self._needs_reset = True

    def get_state(self) -> bytes:
        """Return this point of the episode, with the generator that draws the later levels."""
        if self._frame is None:
            raise gymnasium.error.ResetNeeded("There is no state before the first reset.")
        state = {
            "format_version": STATE_FORMAT_VERSION,
            "options": self._episode_options(),
            "level_seed": self._level,
            "actions": self._actions,
            "generator": self.np_random.bit_generator.state,
        }
        return json.dumps(state, separators=(",", ":")).encode()

    def set_state(self, state: bytes) -> Frames:
        """Return to a point that `get_state` saved, in any process, and return its frame.

        The episode is replayed up to there. A state that is refused leaves the env as it was.
        """
        level, actions, generator = self._parse_state(state)
        replay = ProcgenEnv(**self.options.model_dump())
        frame = replay._begin(level)
        try:
            for action in actions:
                frame = replay.step(action)[0]
        except gymnasium.error.ResetNeeded:
            raise InputError("set_state: the state is damaged: it outlasts its episode.") from None
        self._game.close()
        self._game, self._level, self._actions = replay._game, replay._level, replay._actions
        self._frame, self._needs_reset = replay._frame, replay._needs_reset
        self.np_random = generator
        return frame

    def __getstate__(self) -> tuple[dict[str, Any], bytes | None]:
        """Let `pickle` and `copy.deepcopy` copy an env in mid-episode, by way of its state."""
        attributes = {key: value for key, value in vars(self).items() if key != "_game"}
        return attributes, None if self._frame is None else self.get_state()

    def __setstate__(self, saved: tuple[dict[str, Any], bytes | None]) -> None:
        attributes, state = saved
        vars(self).update(attributes)
        self._game = ProcgenEnvs(self.options, [0], threads=1)
        if state:
            self.set_state(state)

    def _begin(self, level: Any) -> Frames:
        self._game.choose(0, level)
        frame: Frames = self._game.reset(_ONLY)[0]
        self._level, self._actions = None if level is None else int(level), []
        self._frame, self._needs_reset = frame, False
        return frame.copy()

    def _episode_options(self) -> dict[str, Any]:
        """Return the options on which an episode depends once its level is known."""
        return self.options.model_dump(exclude={"num_levels", "start_level"})

    def _parse_state(self, state: bytes) -> tuple[int | None, list[int], np.random.Generator]:
        """Return a state's level, actions and generator, if it is of this game and its options."""
        try:
            saved = json.loads(state)
            if (version := saved["format_version"]) > STATE_FORMAT_VERSION:
                raise InputError(f"set_state: the state has format {version}. Upgrade procgen-kit.")
            for key, own in self._episode_options().items():
                if (other := saved["options"][key]) != own:
                    raise InputError(
                        f"set_state: the state is of {key} {other!r:.60}, but this env has {own!r}."
                    )
            actions = [range(NUM_ACTIONS).index(action) for action in saved["actions"]]
            generator = np.random.default_rng()
            generator.bit_generator.state = saved["generator"]
            return saved["level_seed"], actions, generator
        except (ValueError, TypeError, LookupError, OverflowError):
            raise InputError("set_state: the state is damaged, or not from get_state.") from None
