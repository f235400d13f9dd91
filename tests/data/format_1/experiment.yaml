format-1:
  env: CartPole-v1
  run: PPO
  stop: {timesteps_total: 5120}
  config:
    seed: 0
    num_envs_per_env_runner: 8
    train_batch_size: 512
    num_epochs: 8
    lr: 0.01
    lambda: 0.95
    observation_filter: MeanStdFilter
    normalize_rewards: true
    model: {fcnet_hiddens: [8]}
