# Only a joint choice pays 8, and missing it costs 12. QMIX settles for 0.
wqmix-central-matrix:
  env: matrix_game
  run: WQMIX
  stop: {evaluation/episode_reward_mean: 8, timesteps_total: 2e4}
  config:
    weighting: central
    num_envs_per_env_runner: 8
    rollout_fragment_length: 1
    sequence_length: 1
    n_step: 1
    burn_in: 0
    memory_size: 8
    train_batch_size: 64
    num_steps_sampled_before_learning_starts: 100
    min_sample_timesteps_per_iteration: 4000
    lr: 3e-3
    epsilon: 1  # Every joint action is tried equally, so the reward threshold is on evaluation.
    evaluation_interval: 1
    model: {fcnet_hiddens: [32], fcnet_activation: relu}
