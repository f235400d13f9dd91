# Each agent sees its goal only at the start, so has to remember it.
qmix-errands:
  env: errands
  run: QMIX
  stop: {episode_reward_mean: 0.7, timesteps_total: 5e5}
  config:
    env_config: {forgetful: true, size: 4}
    num_envs_per_env_runner: 16
    rollout_fragment_length: 2
    sequence_length: 8
    target_network_update_freq: 1000
    burn_in: 0
    lr: 2e-3
    gamma: 0.9
    epsilon: [[0, 1], [2e4, 0.03]]
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
