# Categorical DQN. The atoms span the discounted returns that are possible.

c51-cartpole:
  env: CartPole-v1
  run: C51
  stop: {episode_reward_mean: 195, timesteps_total: 3000000}
  config:
    model: {fcnet_hiddens: [64], fcnet_activation: relu}
    hiddens: [64]
    num_envs_per_env_runner: 32
    rollout_fragment_length: 1
    train_batch_size: 128
    lr: 2e-3
    target_network_update_freq: 1000
    epsilon: [[0, 1], [20000, 0.02]]
    n_step: 5
    v_min: 0
    v_max: 100
