# SAC with discrete actions.

sac-cartpole:
  env: CartPole-v1
  run: SAC
  stop: {episode_reward_mean: 195, timesteps_total: 1000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    num_envs_per_env_runner: 32
    train_batch_size: 128
    lr: 2e-3
    n_step: 5
    tau: 0.03
    initial_alpha: 0.2
    target_entropy: 0.2
