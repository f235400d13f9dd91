# Eight random settings of PPO. Those that lag behind are stopped early.

asha-cartpole:
  env: CartPole-v1
  run: PPO
  stop: {timesteps_total: 32768}
  num_samples: 8
  scheduler: {type: asha, grace_period: 4096, reduction_factor: 2}
  config:
    model: {fcnet_hiddens: [64, 64]}
    num_envs_per_env_runner: 8
    train_batch_size: 1024
    lr: {loguniform: [1e-5, 1e-2]}
    num_epochs: {randint: [2, 9]}
    lambda: {choice: [0.8, 0.95]}
