# The apple pays 1 and the treasure 10. The return includes the policies that explore.

ngu-treasure:
  env: apple_key_door_treasure
  run: NGU
  stop: {episode_reward_mean: 8, timesteps_total: 1000000}
  config:
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
    hiddens: []
    num_envs_per_env_runner: 16
    rollout_fragment_length: 16
    training_intensity: 5
    sequence_length: 10
    burn_in: 2
    memory_size: 32
    residual: true
    lr: 2e-3
    gamma: 0.95
    gamma_min: 0.9
    bonus_coeff: 0.003  # A new cell's bonus is about 30, and a revisited one's at most 1.
    target_network_update_freq: 2000
