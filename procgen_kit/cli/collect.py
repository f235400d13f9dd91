"""`procgen-kit collect`."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from procgen_kit import cpu
from procgen_kit.checkpoints.checkpoint import Checkpoint
from procgen_kit.cli import output
from procgen_kit.cli.destinations import make_writable
from procgen_kit.cli.device import chosen_device
from procgen_kit.datasets.minari_files import (
    FORMAT_VERSION,
    LONGEST_EPISODE,
    MinariWriter,
    dataset_id,
)
from procgen_kit.datasets.recording import Recording
from procgen_kit.datasets.trajectory import Trajectory
from procgen_kit.environments.masks import MaskedSpace
from procgen_kit.errors import InputError, RunError, collecting_notices, located
from procgen_kit.evaluation.rollout import Rollout, rollout_trial
from procgen_kit.experiment.yaml_text import parse_yaml
from procgen_kit.interruption import Interrupted
from procgen_kit.options import as_mapping
from procgen_kit.runtime.signals import Signals
from procgen_kit.seeding import derive_seed, fresh_seed


def collect(
    checkpoint: Checkpoint,
    episodes: int,
    out: Path,
    noises: Sequence[float],
    seed: int | None,
    config: str,
    device_name: str | None = None,
) -> int:
    """Record episodes of the checkpoint's policy in `out`, and return the exit status."""
    device = chosen_device(device_name, checkpoint)
    with located("--config"):
        changes = as_mapping(parse_yaml(config), "the value")
    if not all(map(math.isfinite, noises)):
        raise InputError("--noise: should be a finite number.")
    if len(noises) > episodes:
        raise InputError("--noise: episodes take the levels in turn, so there are too few for all.")
    if out.is_file() or (out.is_dir() and any(each.name[0] != "." for each in out.iterdir())):
        raise InputError(f"--out: {out} is not an empty folder. Choose another name.")
    with located("--out"):
        dataset_id(out)
    seed, returns = fresh_seed() if seed is None else seed, list[float]()
    writer: MinariWriter | None = None

    def keep(episode: Trajectory) -> None:
        nonlocal writer
        spaces = game.env.observation_space, game.env.action_space
        try:
            writer = writer or MinariWriter.begin(out, *spaces, _notes(game, noises, seed))
            writer.add(episode)
        except OSError as error:
            raise RunError(
                f"cannot write to {out}: {error}. It keeps {len(returns):,} episodes."
            ) from None
        returns.append(float(episode.rewards.sum()))
        reward, steps = round(returns[-1], 4), len(episode.rewards)
        print(f"Episode #{len(returns) - 1}: reward: {reward} steps: {steps}", flush=True)

    class UntilSignal(Recording):
        def step(self, *arguments: Any) -> Any:
            if signals.received:
                raise Interrupted
            return super().step(*arguments)

    cpu.configure(cpu.threads())
    with collecting_notices() as notices:
        trial = rollout_trial(checkpoint, changes)
        horizon = min(trial.config.horizon or LONGEST_EPISODE, LONGEST_EPISODE)
        settings = keep, noises, horizon, derive_seed(seed, "noise")
        game = Rollout(
            trial,
            checkpoint.weights(),
            episodes,
            derive_seed(seed, "collect"),  # Rollout with this seed is not to replay these levels.
            device,
            wrap=lambda env: UntilSignal(env, *settings),
        )
    if any(noises) and isinstance(game.env.observation_space, MaskedSpace):
        game.env.close()
        raise InputError("--noise: would take actions that this env's action masks forbid.")
    for text in notices:
        output.notice(text)
    make_writable(out, "--out")
    output.console.print(f"Checkpoint: {checkpoint.folder}, seed {seed}")
    with Signals() as signals:
        try:
            list(game.play())
        except Interrupted:
            output.console.print("Interrupted. The finished episodes are kept.")
        if writer:
            writer.close()
            size = f"{len(returns):,} episodes, {writer.total_steps:,} steps"
            output.console.print(f"{out}: {size}, mean return {statistics.fmean(returns):.2f}")
    return 128 + signals.received if signals.received else 0


def _notes(game: Rollout, noises: Sequence[float], seed: int) -> dict[str, Any]:
    experiment = game.trial.to_dict()
    ours = {"format_version": FORMAT_VERSION, "env": experiment["env"], "seed": seed}
    ours |= {"env_config": experiment["config"]["env_config"], "noise": list(noises)}
    scores = zip(("ref_min_score", "ref_max_score"), game.env.score_range or (), strict=False)
    return {"algorithm_name": experiment["run"], "procgen_kit": ours, **dict(scores)}
