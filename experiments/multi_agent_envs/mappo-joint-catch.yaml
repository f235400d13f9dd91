# Only smoke-tested: a few updates have been run, never the whole experiment.
# Two of three predators must reach a slowed prey at once. The return is the share of catches.

mappo-joint-catch:
  env: joint_catch
  run: MAPPO
  stop: {timesteps_total: 1e6}
  config:
    env_config: {predators: 3, catchers: 2, prey_speed: 0.7}
    num_envs_per_env_runner: 16
    train_batch_size: 2048
    minibatch_size: 512
    num_epochs: 4
    lr: 1e-3
    gamma: 0.95
    lambda: 0.95
    clip_param: 0.2
    vf_clip_param: null
    kl_coeff: 0
    entropy_coeff: 0.01
    grad_clip: 0.5
    normalize_rewards: true
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
