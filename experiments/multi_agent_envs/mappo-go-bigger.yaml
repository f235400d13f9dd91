# Only smoke-tested: a few updates have been run, never the whole experiment.
# Two teams of two, all played by one network.

mappo-go-bigger:
  env: go_bigger
  run: MAPPO
  stop: {timesteps_total: 3e6}
  config:
    env_config: {match: t2p2}
    num_envs_per_env_runner: 4
    train_batch_size: 1024
    minibatch_size: 256
    num_epochs: 4
    lr: 5e-4
    gamma: 0.99
    lambda: 0.95
    clip_param: 0.2
    vf_clip_param: null
    kl_coeff: 0
    entropy_coeff: 0.01
    grad_clip: 0.5
    normalize_rewards: true
    model: {fcnet_hiddens: [128, 128], fcnet_activation: relu}
