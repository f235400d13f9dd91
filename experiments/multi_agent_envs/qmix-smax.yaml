# Only smoke-tested: a few updates have been run, never the whole experiment.
# Three marines against three. This is SMAX, so its scores are not comparable with SMAC's.

qmix-smax:
  env: smax
  run: QMIX
  stop: {timesteps_total: 1e6}
  config:
    env_config: {map: 3m}
    num_envs_per_env_runner: 16
    rollout_fragment_length: 2
    sequence_length: 16
    burn_in: 0
    lr: 5e-4
    gamma: 0.99
    epsilon: [[0, 1], [3e4, 0.05]]
    target_network_update_freq: 6400  # 200 updates, as in the paper. With 500 the values diverged.
    grad_clip: 10
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
