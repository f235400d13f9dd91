"""What a run reports: results, result files and the progress display."""
