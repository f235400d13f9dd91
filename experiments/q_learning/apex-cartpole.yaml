# Two runners that never wait. The return includes the envs that explore most.

apex-cartpole:
  env: CartPole-v1
  run: APEX
  stop: {episode_reward_mean: 195, timesteps_total: 3000000}
  config:
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
    hiddens: [64]
    num_env_runners: 2
    num_envs_per_env_runner: 16
    rollout_fragment_length: 16
    train_batch_size: 128
    training_intensity: 4
    n_step: 5
    lr: 2e-3
    target_network_update_freq: 1000
