# Three agents share one network.
mappo-errands:
  env: errands
  run: MAPPO
  stop: {episode_reward_mean: 0.85, timesteps_total: 3e5}
  config:
    num_envs_per_env_runner: 16
    train_batch_size: 1024
    minibatch_size: 512
    num_epochs: 4
    lr: 2e-3
    gamma: 0.95
    lambda: 0.9
    clip_param: 0.2
    kl_coeff: 0
    entropy_coeff: 0.01
    grad_clip: 0.5
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
