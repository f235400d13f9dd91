# Two runners that never wait, corrected by V-trace.

impala-cartpole:
  env: CartPole-v1
  run: IMPALA
  stop: {episode_reward_mean: 195, timesteps_total: 1000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_env_runners: 2
    num_envs_per_env_runner: 8
    train_batch_size: 256
    lr: 1e-3
    entropy_coeff: 0.001
    normalize_rewards: true
