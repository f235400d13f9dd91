# Continuous moves.
masac-errands-continuous:
  env: errands
  run: MASAC
  stop: {episode_reward_mean: 0.8, timesteps_total: 2e5}
  config:
    env_config: {continuous: true}
    num_envs_per_env_runner: 8
    train_batch_size: 128
    lr: 2e-3
    gamma: 0.9
    tau: 0.02
    initial_alpha: 0.02
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
