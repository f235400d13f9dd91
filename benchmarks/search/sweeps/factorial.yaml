# Eleven changes to the CPU hour's recipe that cost little time, in a Plackett-Burman design: each is
# on in six of the twelve settings, and each pair in three. A setting's name lists its changes.

base: &base
  env: stacked_procgen_env
  run: PPO
  stop: {timesteps_total: 1000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config:
      env_name: &games {grid_search: [miner, chaser, starpilot]}
      distribution_mode: easy
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    model: {custom_model: search_cnn}
    num_envs_per_env_runner: 64
    train_batch_size: 4096
    minibatch_size: 512
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.99
    lambda: 0.95
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: null
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0.0

rollout-32_minibatch-256_lambda-0.8_gamma-0.996_entropy-0.003_value-weight-2:
  <<: *base
  config:
    <<: *config
    train_batch_size: 2048
    minibatch_size: 256
    lambda: 0.8
    gamma: 0.996
    entropy_coeff: 0.003
    vf_loss_coeff: 2.0

minibatch-256_hl-gauss_gamma-0.996_entropy-0.003_frame-gap-3_clip-0.4:
  <<: *base
  run: HLGaussPPO
  env: frame_gap_procgen_env
  config:
    <<: *config
    minibatch_size: 256
    gamma: 0.996
    entropy_coeff: 0.003
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    clip_param: 0.4

rollout-32_hl-gauss_lambda-0.8_entropy-0.003_frame-gap-3_patches:
  <<: *base
  run: HLGaussPPO
  env: frame_gap_procgen_env
  config:
    <<: *config
    train_batch_size: 2048
    lambda: 0.8
    entropy_coeff: 0.003
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}

minibatch-256_lambda-0.8_gamma-0.996_frame-gap-3_patches_lr-0.0015:
  <<: *base
  env: frame_gap_procgen_env
  config:
    <<: *config
    minibatch_size: 256
    lambda: 0.8
    gamma: 0.996
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    lr: 1.5e-3

hl-gauss_gamma-0.996_entropy-0.003_patches_lr-0.0015_value-weight-2:
  <<: *base
  run: HLGaussPPO
  config:
    <<: *config
    gamma: 0.996
    entropy_coeff: 0.003
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    lr: 1.5e-3
    vf_loss_coeff: 2.0

lambda-0.8_entropy-0.003_frame-gap-3_lr-0.0015_value-weight-2_clip-0.4:
  <<: *base
  env: frame_gap_procgen_env
  config:
    <<: *config
    lambda: 0.8
    entropy_coeff: 0.003
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    lr: 1.5e-3
    vf_loss_coeff: 2.0
    clip_param: 0.4

rollout-32_gamma-0.996_frame-gap-3_patches_value-weight-2_clip-0.4:
  <<: *base
  env: frame_gap_procgen_env
  config:
    <<: *config
    train_batch_size: 2048
    gamma: 0.996
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    vf_loss_coeff: 2.0
    clip_param: 0.4

rollout-32_minibatch-256_entropy-0.003_patches_lr-0.0015_clip-0.4:
  <<: *base
  config:
    <<: *config
    train_batch_size: 2048
    minibatch_size: 256
    entropy_coeff: 0.003
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    lr: 1.5e-3
    clip_param: 0.4

rollout-32_minibatch-256_hl-gauss_frame-gap-3_lr-0.0015_value-weight-2:
  <<: *base
  run: HLGaussPPO
  env: frame_gap_procgen_env
  config:
    <<: *config
    train_batch_size: 2048
    minibatch_size: 256
    env_config: {env_name: *games, distribution_mode: easy, reduced_actions: true, frame_gap: 3}
    lr: 1.5e-3
    vf_loss_coeff: 2.0

minibatch-256_hl-gauss_lambda-0.8_patches_value-weight-2_clip-0.4:
  <<: *base
  run: HLGaussPPO
  config:
    <<: *config
    minibatch_size: 256
    lambda: 0.8
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    vf_loss_coeff: 2.0
    clip_param: 0.4

rollout-32_hl-gauss_lambda-0.8_gamma-0.996_lr-0.0015_clip-0.4:
  <<: *base
  run: HLGaussPPO
  config:
    <<: *config
    train_batch_size: 2048
    lambda: 0.8
    gamma: 0.996
    lr: 1.5e-3
    clip_param: 0.4
