# Hindsight relabelling on 20 bits. With `--set config.hindsight=null` the goal is never found.

dqn-her-bit-flip:
  env: bit_flip
  run: DQN
  stop: {episode_reward_mean: 0.9, timesteps_total: 3000000}
  config:
    env_config: {bits: 20}
    model: {fcnet_hiddens: [256], fcnet_activation: relu}
    hiddens: []
    num_envs_per_env_runner: 32
    rollout_fragment_length: 1
    train_batch_size: 256
    lr: 1e-3
    gamma: 0.9
    target_network_update_freq: 4000
    epsilon: [[0, 0.5], [100000, 0.05]]
    replay_buffer_config: {capacity: 300000}
    hindsight: {share: 0.8, horizon: 8}
    min_sample_timesteps_per_iteration: 8000
