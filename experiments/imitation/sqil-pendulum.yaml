# SQIL. The reward threshold is on the mean of the last 16 episodes.
# `python -m benchmarks.inputs pendulum` makes the data.

sqil-pendulum:
  env: Pendulum-v1
  run: SQIL
  stop: {episode_reward_mean: -250, timesteps_total: 200000}
  config:
    input: data/pendulum
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 16
    num_envs_per_env_runner: 8
    train_batch_size: 128
    lr: 2e-3
    gamma: 0.95
    tau: 0.02
    initial_alpha: 0.05
    min_sample_timesteps_per_iteration: 1600
