# TD3+BC, on noisy play. The reward threshold is on the mean of 32 episodes.
# `python -m benchmarks.inputs pendulum-poor` makes the data.

td3bc-pendulum:
  env: Pendulum-v1
  run: TD3BC
  stop: {episode_reward_mean: -250, training_iteration: 60}
  config:
    input: data/pendulum-poor
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 32
    num_envs_per_env_runner: 32
    train_batch_size: 128
    lr: 1e-3
    gamma: 0.98
    tau: 0.02
    alpha: 25
