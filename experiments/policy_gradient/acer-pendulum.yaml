# ACER with continuous actions, and so with the stochastic dueling network.

acer-pendulum:
  env: Pendulum-v1
  run: ACER
  stop: {episode_reward_mean: -250, timesteps_total: 1000000}
  config:
    model: {fcnet_hiddens: [64, 64], fcnet_activation: tanh}
    metrics_num_episodes_for_smoothing: 10
    num_envs_per_env_runner: 16
    rollout_fragment_length: 10
    training_intensity: 4
    replay_buffer_config: {capacity: 10000}
    lr: 1e-3
    gamma: 0.95
    entropy_coeff: 0
    observation_filter: MeanStdFilter
    normalize_rewards: true
    grad_clip: 10
