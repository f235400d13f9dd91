# SAC. The reward threshold is on the mean of the last 10 episodes.

sac-pendulum:
  env: Pendulum-v1
  run: SAC
  stop: {episode_reward_mean: -250, timesteps_total: 60000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 10
    num_envs_per_env_runner: 4
    train_batch_size: 128
    lr: 2e-3
    gamma: 0.98
    tau: 0.02
    min_sample_timesteps_per_iteration: 800
    initial_alpha: 0.2
    random_timesteps: 400
    num_steps_sampled_before_learning_starts: 400
