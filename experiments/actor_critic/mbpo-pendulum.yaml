# sac-pendulum.yaml with a model, which lets it take 8 times the gradient steps on the same data.

mbpo-pendulum:
  env: Pendulum-v1
  run: MBPO
  stop: {episode_reward_mean: -250, timesteps_total: 20000}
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
    training_intensity: 256
    ensemble_size: 5
    num_elites: 3
    dynamics_hiddens: [64, 64]
    dynamics_lr: 3e-3
    dynamics_updates: 300
    dynamics_interval: 400
    num_rollouts: 10000
    rollout_length: 3
