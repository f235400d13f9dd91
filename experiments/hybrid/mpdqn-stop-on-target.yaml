# MPDQN. Reaching the target pays about 0.65, and stopping on it 1.

mpdqn-stop-on-target:
  env: stop_on_target
  run: MPDQN
  stop: {episode_reward_mean: 1.4, timesteps_total: 600000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
    num_envs_per_env_runner: 8
    train_batch_size: 128
    lr: 1e-3
    gamma: 0.95
    tau: 0.01
    random_timesteps: 5000
