# HPPO. Reaching the target pays about 0.65, and stopping on it 1.

hppo-stop-on-target:
  env: stop_on_target
  run: HPPO
  stop: {episode_reward_mean: 1.4, timesteps_total: 2000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 64
    train_batch_size: 2048
    minibatch_size: 256
    lr: 2e-3
    lambda: 0.95
    clip_param: 0.2
    kl_coeff: 0
    grad_clip: 0.5
    normalize_rewards: true
    num_epochs: 6
    gamma: 0.95
    entropy_coeff: 0.003
