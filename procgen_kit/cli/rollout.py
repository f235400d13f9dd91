"""`procgen-kit rollout`."""

import json
import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.cli.destinations import check_file, make_writable
from procgen_kit.cli.device import chosen_device
from procgen_kit.compat.old_rollouts import TransitionRecorder
from procgen_kit.datasets.scores import normalized_score
from procgen_kit.errors import InputError, collecting_notices, located
from procgen_kit.evaluation.levels import checked_levels, parse_levels
from procgen_kit.evaluation.rollout import Rollout, describe_levels, summarize
from procgen_kit.experiment.yaml_text import parse_yaml
from procgen_kit.learning.policy import Policy
from procgen_kit.options import as_mapping
from procgen_kit.plugins.algorithm_lookup import find_algorithm
from procgen_kit.plugins.user_callbacks import load_callbacks
from procgen_kit.runs.result_files import plain
from procgen_kit.sampling.callbacks import EpisodeHooks
from procgen_kit.sampling.player import Outcome
from procgen_kit.seeding import fresh_seed


@dataclass(frozen=True)
class OldFlags:
    """What the 2020 kit's rollout.py took as well."""

    run: str | None = None
    env: str | None = None
    steps: int = 0
    out: Path | None = None
    save_info: bool = False
    use_shelve: bool = False
    track_progress: bool = False

    def recorder(self) -> TransitionRecorder | None:
        if self.out:
            check_file(self.out, "--out")
            return TransitionRecorder(
                self.out, self.save_info, self.use_shelve, self.track_progress
            )
        if self.save_info or self.use_shelve or self.track_progress:
            raise InputError("--save-info, --use-shelve and --track-progress need --out FILE.")
        return None


def rollout(
    checkpoint: Checkpoint,
    episodes: int | None,
    seed: int | None,
    config: str,
    json_file: Path | None,
    video_dir: Path | None,
    old: OldFlags,
    opponent: str | None = None,
    level_ranges: str | None = None,
    device_name: str | None = None,
) -> None:
    device = chosen_device(device_name, checkpoint)
    with located("--config"):
        changes = as_mapping(parse_yaml(config), "the value")
    chosen = None
    if level_ranges is not None:
        with located("--levels"):
            if episodes is not None or old.steps:
                raise InputError("each is played once, so leave out --episodes and --steps.")
            env_config = as_mapping(changes.get("env_config"), "--config env_config")
            chosen = checked_levels(parse_levels(level_ranges), env_config)
    if opponent is not None:
        if not find_algorithm(checkpoint.description.experiment["run"]).config_class.is_multi_agent:
            raise InputError("--opponent: needs a checkpoint that was trained in a two-player env.")
        if changes.setdefault("opponent", opponent) != opponent:
            raise InputError("--opponent: --config names another. Keep one of them.")
    if old.run not in (None, run := checkpoint.description.experiment["run"]):
        raise InputError(f"--run: this checkpoint was trained by {run}, not {old.run}.")
    if episodes == 0 and not old.steps:
        raise InputError("--episodes: should be at least 1.")
    if episodes and old.steps:
        output.notice("--steps has no effect beside --episodes.")
    step_limit = math.inf if episodes or not old.steps else old.steps
    if json_file:
        check_file(json_file, "--json")
    if video_dir:
        make_writable(video_dir, "--video-dir")

    callbacks = load_callbacks()
    seed, recorder = fresh_seed() if seed is None else seed, old.recorder()
    cpu.configure(cpu.threads())
    with collecting_notices() as notices:
        count = episodes or old.steps or 5
        game = Rollout.of(
            checkpoint,
            changes,
            count,
            seed,
            old.env,
            EpisodeHooks(callbacks, recorder) if recorder else callbacks,
            all_levels=True,
            per_game=True,
            levels=chosen,
            device=device,
        )
    for text in notices:
        output.notice(text)
    trained = checkpoint.description.result.get("timesteps_total", 0)
    output.console.print(f"Checkpoint: {checkpoint.folder} ({trained:,} steps), seed {seed}")
    if isinstance(game.policy, Policy) and (standings := game.policy.standings()):
        output.table(list(standings[0]), [list(row.values()) for row in standings])
    outcomes, steps = [], 0
    for number, outcome in enumerate(game.play(video_dir)):
        outcomes.append(outcome)
        reward, steps = round(outcome.total_reward, 4), steps + outcome.length
        line = f"Episode #{number}: reward: {reward} steps: {outcome.length}"
        line += f" game: {outcome.game}" if outcome.game else ""
        print(line + (f" level: {outcome.level_seed}" if chosen else ""), flush=True)
        if recorder:
            recorder.keep_next()
        if steps >= step_limit:
            break
    if recorder:
        recorder.close()

    summary: dict[str, Any] = summarize(outcomes, game.env.score_range) | {"seed": seed}
    levels = describe_levels(game.trial, level_ranges)
    summary |= {"checkpoint": str(checkpoint.folder), "game": game.trial.game, "levels": levels}
    run = f"{checkpoint.description.name}, {checkpoint.folder.absolute().parent}"
    output.console.print(f"Run: {run}\nGame: {', '.join(filter(None, [game.trial.game, levels]))}")
    played = f"{len(outcomes):,} episodes, ± one standard error" if outcomes[1:] else "1 episode"
    output.console.print(f"Mean return: {_with_error(summary, 'mean_return', 2)} ({played})")
    if "games" in summary:
        rows = [
            [name, _with_error(own, "mean_return", 2), _with_error(own, "normalized_return", 3)]
            for name, own in summary["games"].items()
        ]
        output.table(["Game", "Mean return", "Normalised return"], rows)
    if summary["normalized_return"] is not None:
        output.console.print(f"Normalised return: {_with_error(summary, 'normalized_return', 3)}")
    for name, value in summary["custom_metrics"].items():
        if name.endswith("_mean"):
            output.console.print(f"custom_metrics/{name}: {value:.4g}", markup=False)
    if getattr(game.trial.config, "opponent", None):
        output.console.print(_record(outcomes))
    elif names := outcomes[0].agent_returns:
        for name in names:
            mean = statistics.fmean((each.agent_returns or {})[name] for each in outcomes)
            output.console.print(f"  {name}: {mean:.2f}")
    if score := normalized_score(game.trial, summary["mean_return"]):
        summary |= score
        output.console.print(f"Normalised score, from 0 to 100: {summary['normalized_score']:.1f}")
    if video_dir:
        output.console.print(f"Videos: {video_dir}")
    if json_file:
        json_file.write_text(json.dumps(plain(summary), indent=2) + "\n")


def _record(outcomes: list[Outcome]) -> str:
    leads = [2 * each.total_reward - sum((each.agent_returns or {}).values()) for each in outcomes]
    won, lost = sum(lead > 1e-9 for lead in leads), sum(lead < -1e-9 for lead in leads)
    return f"Won {won:,}, drew {len(leads) - won - lost:,}, lost {lost:,}."


def _with_error(summary: dict[str, Any], key: str, decimals: int) -> str:
    if summary[key] is None:
        return "-"
    error = summary[f"{key}_standard_error"]
    return f"{summary[key]:.{decimals}f}" + ("" if error is None else f" ± {error:.{decimals}f}")
