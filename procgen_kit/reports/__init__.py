"""Results of many runs: one table, its statistics, a paper's figures and the report page."""
