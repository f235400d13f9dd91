# Changes to release 1's CPU-hour recipe, for a million steps each. A name lists its changes.
# `small` is the base of factorial.yaml without its reward timeout.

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

minibatch-256_hl-gauss_gamma-0.996_entropy-0.003_frame-gap-3_clip-0.4:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    env_config: {<<: *env, env_name: starpilot, frame_gap: 3}
    minibatch_size: 256
    gamma: 0.996
    entropy_coeff: 0.003
    clip_param: 0.4

rollout-32_hl-gauss_lambda-0.8_entropy-0.003_frame-gap-3_patches:
  <<: *base
  config:
    <<: *config
    hl_gauss: {}
    env_config: {<<: *env, env_name: starpilot, frame_gap: 3}
    model: {custom_model: search_cnn, first_stage: patches, stages: [[32, 0], [32, 1], [64, 1]]}
    train_batch_size: 2048
    lambda: 0.8
    entropy_coeff: 0.003

rollout-32_minibatch-256_lambda-0.8_gamma-0.996_entropy-0.003_value-weight-2:
  <<: *base
  config:
    <<: *config
    env_config: {<<: *env, env_name: starpilot}
    train_batch_size: 2048
    minibatch_size: 256
    lambda: 0.8
    gamma: 0.996
    entropy_coeff: 0.003
    vf_loss_coeff: 2.0

small:
  <<: *base
  config:
    <<: *config
    env_config: {<<: *env, env_name: miner}
    model: {custom_model: search_cnn, feature_rms: 0.25}
    train_batch_size: 2048
    minibatch_size: 256
    lambda: 0.8
    gamma: 0.996
    vf_loss_coeff: 2.0
