# A cue must be named 8 steps after it was seen. Without memory, 0.25 is the most.
# The return includes the envs that explore most.

r2d2-recall:
  env: recall
  run: R2D2
  stop: {episode_reward_mean: 0.9, timesteps_total: 400000}
  config:
    model: {fcnet_hiddens: [32], fcnet_activation: relu}
    hiddens: []
    num_envs_per_env_runner: 16
    rollout_fragment_length: 2
    sequence_length: 10
    memory_size: 32
    lr: 2e-3
    gamma: 0.95
    burn_in: 5
