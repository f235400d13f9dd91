# PPO from a short replay, in which each step is used at most 8 times.

off-policy-ppo-cartpole:
  env: CartPole-v1
  run: OffPolicyPPO
  stop: {episode_reward_mean: 195, timesteps_total: 600000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 16
    rollout_fragment_length: 16
    train_batch_size: 256
    training_intensity: 4
    replay_buffer_config: {capacity: 2048, max_reuse: 8}
    lr: 1e-3
    n_step: 10
    normalize_rewards: true
