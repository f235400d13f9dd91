"""Compose a figure from run folders: python examples/figures_from_results.py RESULTS figure.pdf"""

import sys

import matplotlib.pyplot as plt

import procgen_kit as pk

results, out = sys.argv[1:]
table = pk.load_results(results)

scores = pk.final_scores(table)
print(scores.pivot_table("score", index="game", columns="method", observed=True))

figure, (left, right) = plt.subplots(
    1, 2, figsize=(11, 4), width_ratios=(3, 2), layout="constrained"
)
pk.plot_aggregate_curves(table, left, smoothing=table["timesteps_total"].max() / 20)
pk.plot_aggregate_scores(table, right, statistic="iqm")
figure.savefig(out)
