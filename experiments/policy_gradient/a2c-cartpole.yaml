# One gradient step for each 8 steps of 16 envs.

a2c-cartpole:
  env: CartPole-v1
  run: A2C
  stop: {episode_reward_mean: 195, timesteps_total: 1000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 16
    train_batch_size: 128
    lr: 1e-3
    entropy_coeff: 0.001
    normalize_rewards: true
