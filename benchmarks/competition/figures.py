"""Write the pretrained agents' table, plot and clip into the README and the manual.

python -m benchmarks.competition.figures
"""

import re
import statistics
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from PIL import Image

import procgen_kit as pk
from benchmarks.competition.protocol import ROUND_2_GAMES, TUNING_GAMES
from benchmarks.processes import ROOT
from procgen_kit.checkpoints.pretrained import Card, cards
from procgen_kit.games.facts import GAMES, normalized
from procgen_kit.reports.published import openai_ppo
from procgen_kit.submission.checks import STEPS

PAGES = (ROOT / "README.md", ROOT / "docs/benchmarks.md")
_TABLE = re.compile(r"^\| Game \| Graded return \|.*(\n\|.*)*", re.MULTILINE)
_COLUMNS, _CLIP_STEPS, _FRAME_MS = 8, 120, 67


def _openai(game: str) -> dict[int, float]:
    (returns,) = openai_ppo(game, 0).values()
    return returns


def table(agents: Mapping[str, Card]) -> str:
    """Return a row for each graded game, and one for each group whose games are all graded."""
    lines = [
        "| Game | Graded return | Normalised | In training | OpenAI's PPO, 8M | At 25M |",
        "|---|---|---|---|---|---|",
    ]
    returns = {
        game: (card.training_return, _openai(game)[STEPS], _openai(game)[25_000_000])
        for game, card in agents.items()
    }
    for game, card in agents.items():
        name = f"{game} (tuned on)" if game in TUNING_GAMES else game
        if card.timesteps_total < STEPS:
            name += f" ({card.timesteps_total / 1e6:.1f}M steps)"
        graded = f"{card.mean_return:.2f} ± {card.standard_error:.2f}"
        others = " | ".join(f"{value:.1f}" for value in returns[game])
        lines.append(f"| {name} | {graded} | {card.normalized_return:.2f} | {others} |")
    groups = {
        "The six of Round 2": ROUND_2_GAMES,
        "The six that were tuned on": TUNING_GAMES,
        "The ten untouched": [game for game in GAMES if game not in TUNING_GAMES],
        "All 16": list(GAMES),
    }
    for name, games in groups.items():
        if set(games) <= set(agents):
            rows = [
                (agents[game].normalized_return, *(normalized(r, game) for r in returns[game]))
                for game in games
            ]
            means = (f"{statistics.fmean(column):.2f}" for column in zip(*rows, strict=True))
            lines.append(f"| **{name}, normalised** | | {' | '.join(means)} |")
    return "\n".join(lines)


def plot(agents: Mapping[str, Card], file: Path) -> None:
    """Draw each agent's learning curve beside that of OpenAI's PPO."""
    columns = min(4, len(agents))
    rows = -(-len(agents) // columns)
    figure = Figure((2.6 * max(3, columns), 1.9 * rows + 0.6), layout="constrained")
    for at, (game, card) in enumerate(agents.items(), 1):
        axes = figure.add_subplot(rows, columns, at, title=game)
        theirs = {steps: value for steps, value in _openai(game).items() if steps <= STEPS}
        lines = [
            axes.plot(np.array(list(curve)) / 1e6, list(curve.values()), style, ms=3)[0]
            for curve, style in ((card.learning_curve, "C0-"), (theirs, "C7o-"))
        ]
        lines.append(axes.axhline(_openai(game)[25_000_000], color="C7", ls=":"))
    labels = ["procgen-kit", "OpenAI's PPO", "OpenAI's PPO after 25M steps"]
    figure.legend(lines, labels, loc="outside upper center", ncols=3, frameon=False)
    figure.supxlabel("Million steps")
    figure.supylabel("Training return")
    figure.savefig(file, dpi=100)


def _play(game: str) -> list[np.ndarray]:
    """Return the frames of the agent's first steps from a fixed seed, whatever happens in them."""
    agent, frames = pk.load_agent(f"pretrained:{game}"), []
    with closing(agent.make_env(seed=0)) as env:
        observations, _ = env.reset()
        for _ in range(_CLIP_STEPS):
            frames += env.render()
            observations, *_ = env.step(agent.act(observations))
    return frames


def clip(agents: Mapping[str, Card], file: Path) -> None:
    """Write a GIF of all the agents playing side by side."""
    torch.manual_seed(0)
    games = [np.stack(_play(game)) for game in agents]
    columns = min(_COLUMNS, len(games))
    games += [np.zeros_like(games[0])] * (-len(games) % columns)
    rows = [np.concatenate(games[at : at + columns], 2) for at in range(0, len(games), columns)]
    first, *rest = map(Image.fromarray, np.concatenate(rows, 1))
    first.save(file, save_all=True, append_images=rest, duration=_FRAME_MS, loop=0)


def main() -> None:
    agents = cards()
    for page in PAGES:
        text, count = _TABLE.subn(table(agents), page.read_text())
        if count != 1:
            raise SystemExit(f"{page} should have one table of graded returns, and has {count}.")
        page.write_text(text)
    plot(agents, ROOT / "docs/images/competition.png")
    clip(agents, ROOT / "docs/images/agents.gif")


if __name__ == "__main__":
    main()
