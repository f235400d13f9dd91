"""Other trainers, for benchmarks.ppo_speed. Each runs until it is ended."""
