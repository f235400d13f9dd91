# Three agents cover three landmarks without colliding.

mappo-particle-spread:
  env: particle_world
  run: MAPPO
  stop: {episode_reward_mean: -20, timesteps_total: 1e6}
  config:
    env_config: {scenario: simple_spread}
    num_envs_per_env_runner: 16
    train_batch_size: 1600
    minibatch_size: 400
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
