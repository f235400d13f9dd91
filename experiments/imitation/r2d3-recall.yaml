# r2d2-recall, with 100 demonstrations.
# `python -m benchmarks.inputs recall` makes the data.

r2d3-recall:
  env: recall
  run: R2D3
  stop: {episode_reward_mean: 0.9, timesteps_total: 400000}
  config:
    input: data/recall
    demo_ratio: 0.25
    model: {fcnet_hiddens: [32], fcnet_activation: relu}
    hiddens: []
    num_envs_per_env_runner: 16
    rollout_fragment_length: 2
    sequence_length: 10
    memory_size: 32
    lr: 2e-3
    gamma: 0.95
    burn_in: 5
