# Seven changes that cost little time, in a fractional factorial design: each is on in four of the
# eight settings, and each pair in two. A setting's name lists its changes.

base: &base
  env: search_env
  run: PPO
  stop: {timesteps_total: 1000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config: &env
      env_name: {grid_search: [miner, starpilot]}
      distribution_mode: easy
      reduced_actions: true
      reward_timeout: 100
    model: {custom_model: search_cnn, feature_rms: 0.25}
    evaluation_config: {env_config: {reward_timeout: null}}
    num_envs_per_env_runner: 64
    train_batch_size: 2048
    minibatch_size: 256
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.996
    lambda: 0.8
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: null
    vf_loss_coeff: 2.0
    entropy_coeff: 0.01
    kl_coeff: 0.0

envs-256_feature-rms-1_hl-gauss_entropy-0.003:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    num_envs_per_env_runner: 256
    model: {custom_model: search_cnn, feature_rms: 1}
    vf_loss_coeff: 0.5
    entropy_coeff: 0.003

gamma-0.99_feature-rms-1_frame-gap-3_entropy-0.003:
  <<: *base
  config:
    <<: *config
    gamma: 0.99
    model: {custom_model: search_cnn, feature_rms: 1}
    env_config: {<<: *env, frame_gap: 3}
    entropy_coeff: 0.003

envs-256_gamma-0.99_hl-gauss_frame-gap-3:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    num_envs_per_env_runner: 256
    gamma: 0.99
    vf_loss_coeff: 0.5
    env_config: {<<: *env, frame_gap: 3}

lambda-0.95_hl-gauss_frame-gap-3_entropy-0.003:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    lambda: 0.95
    vf_loss_coeff: 0.5
    env_config: {<<: *env, frame_gap: 3}
    entropy_coeff: 0.003

envs-256_feature-rms-1_lambda-0.95_frame-gap-3:
  <<: *base
  config:
    <<: *config
    num_envs_per_env_runner: 256
    model: {custom_model: search_cnn, feature_rms: 1}
    lambda: 0.95
    env_config: {<<: *env, frame_gap: 3}

gamma-0.99_feature-rms-1_lambda-0.95_hl-gauss:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    gamma: 0.99
    model: {custom_model: search_cnn, feature_rms: 1}
    lambda: 0.95
    vf_loss_coeff: 0.5

envs-256_gamma-0.99_lambda-0.95_entropy-0.003:
  <<: *base
  config:
    <<: *config
    num_envs_per_env_runner: 256
    gamma: 0.99
    lambda: 0.95
    entropy_coeff: 0.003
