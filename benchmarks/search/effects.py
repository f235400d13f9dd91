"""Print each change's effect on normalised return, for each factorial sweep in results.csv.

    python -m benchmarks.search.effects

An effect is the mean of the four settings with the change, less that of the four without it. Games
that lack some of the eight settings are left out. The standard error is over games.
"""

from pathlib import Path

import pandas

from procgen_kit.games.options import GameOptions, score_range

_SETTINGS = 8


def effects(runs: pandas.DataFrame) -> pandas.DataFrame:
    """Return the effects by change and game, for these rows of results.csv."""
    changes = runs["setting"].str.get_dummies("_").drop(columns="base").astype(bool)
    columns = {}
    for game, rows in runs.groupby("game"):
        bounds = score_range(GameOptions(distribution_mode="easy"), game)
        if bounds and rows["setting"].nunique() == _SETTINGS:
            scores = (rows["rollout_return"] - bounds[0]) / (bounds[1] - bounds[0])
            on = changes.loc[rows.index]
            columns[game] = {
                name: scores[on[name]].mean() - scores[~on[name]].mean() for name in on
            }
    return pandas.DataFrame(columns)


def main() -> None:
    runs = pandas.read_csv(Path(__file__).with_name("results.csv"))
    for sweep in ("factorial", "optimisation"):
        table = effects(runs[runs["sweep"] == sweep])
        table = table.assign(mean=table.mean(axis=1), standard_error=table.sem(axis=1))
        print(sweep, table.sort_values("mean", ascending=False).round(3).to_string(), sep="\n")


if __name__ == "__main__":
    main()
