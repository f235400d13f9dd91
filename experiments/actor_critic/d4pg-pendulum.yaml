# D4PG. The reward threshold is on the mean of the last 10 episodes.

d4pg-pendulum:
  env: Pendulum-v1
  run: D4PG
  stop: {episode_reward_mean: -250, timesteps_total: 60000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    metrics_num_episodes_for_smoothing: 10
    num_envs_per_env_runner: 4
    train_batch_size: 128
    lr: 2e-3
    actor_lr: 5e-4
    exploration_noise: 0.3  # With less, some seeds settle on spinning the pendulum.
    gamma: 0.98
    tau: 0.02
    min_sample_timesteps_per_iteration: 800
    v_min: -600
    v_max: 0
