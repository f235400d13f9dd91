# IDAAC. experiments/procgen/ has it at full size.

idaac-cartpole:
  env: CartPole-v1
  run: IDAAC
  stop: {episode_reward_mean: 195, timesteps_total: 600000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 16
    train_batch_size: 1024
    minibatch_size: 256
    lr: 1e-3
    lambda: 0.95
    clip_param: 0.2
    kl_coeff: 0
    grad_clip: 0.5
    normalize_rewards: true
    num_epochs: 4
    value_epochs: 4
