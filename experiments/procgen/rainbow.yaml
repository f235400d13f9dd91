# Rainbow on stacked frames. Its replay takes 6 GB, since each frame is stored once.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

rainbow:
  env: stacked_procgen_env
  run: Rainbow
  stop: {timesteps_total: 8000000}
  keep_checkpoints_num: 3
  config:
    env_config: {env_name: coinrun, num_levels: 0, num_frames: 2}
    model: {custom_model: impala_cnn_torch}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 64
    rollout_fragment_length: 1
    train_batch_size: 512
    replay_buffer_config: {capacity: 500000, alpha: 0.5, beta: [[0, 0.4], [8000000, 1]]}
    num_steps_sampled_before_learning_starts: 20000
    target_network_update_freq: 32000
    min_sample_timesteps_per_iteration: 16384
    # Rewards are not clipped, so the support spans the scores of all 16 games, in steps of 0.5.
    v_min: -10
    v_max: 65
    num_atoms: 151
    lr: 2.5e-4
    adam_epsilon: 1.5e-4
    grad_clip: 10
