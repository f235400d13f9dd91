"""One page about many runs: reading them, their statistics, plots and the page itself."""
