# Double, dueling DQN with 3-step returns.

dqn-cartpole:
  env: CartPole-v1
  run: DQN
  stop: {episode_reward_mean: 195, timesteps_total: 400000}
  config:
    model: {fcnet_hiddens: [128], fcnet_activation: relu}
    hiddens: [128]
    num_envs_per_env_runner: 8
    rollout_fragment_length: 1
    train_batch_size: 128
    lr: 1e-3
    target_network_update_freq: 1000
    epsilon: [[0, 1], [10000, 0.02]]
    n_step: 3
