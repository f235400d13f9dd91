# One fresh gradient step, and then four from replay.

acer-cartpole:
  env: CartPole-v1
  run: ACER
  stop: {episode_reward_mean: 195, timesteps_total: 600000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    num_envs_per_env_runner: 16
    rollout_fragment_length: 10
    training_intensity: 4
    replay_buffer_config: {capacity: 10000}
    lr: 1e-3
    normalize_rewards: true
    grad_clip: 10
