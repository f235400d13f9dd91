# Only smoke-tested: a few updates have been run, never the whole experiment.
# The return includes the shaped rewards: a whole soup pays 34.

mappo-overcooked:
  env: overcooked
  run: MAPPO
  stop: {timesteps_total: 3e6}
  config:
    env_config: {layout: cramped_room}
    num_envs_per_env_runner: 8
    train_batch_size: 1600
    minibatch_size: 400
    num_epochs: 8
    lr: 1e-3
    gamma: 0.99
    lambda: 0.95
    clip_param: 0.2
    vf_clip_param: null
    kl_coeff: 0
    entropy_coeff: 0.01
    grad_clip: 0.5
    normalize_rewards: true
    model: {fcnet_hiddens: [64, 64], fcnet_activation: relu}
