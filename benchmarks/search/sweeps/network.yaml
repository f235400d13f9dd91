# Changes that cost time, one in each setting, for a million steps.

base: &base
  env: search_env
  run: PPO
  stop: {timesteps_total: 1000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config:
      env_name: {grid_search: [chaser]}
      distribution_mode: easy
      reduced_actions: true
      reward_timeout: 100
    model: &model {custom_model: search_cnn, feature_rms: 0.25}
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
    gamma: 0.99
    lambda: 0.9
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: null
    vf_loss_coeff: 2.0
    entropy_coeff: 0.01
    kl_coeff: 0.0

wide:
  <<: *base
  config:
    <<: *config
    model: {<<: *model, stages: [[32, 0], [64, 1], [128, 1]]}

two-epochs:
  <<: *base
  config: {<<: *config, num_epochs: 2}

auxiliary-phase:
  <<: *base
  run: PPG
  config:
    <<: *config
    model: {<<: *model, vf_share_layers: true}
    detach_critic: false
    aux_interval: 8
    aux_epochs: 1

unpooled:
  <<: *base
  config:
    <<: *config
    model: {<<: *model, first_stage: unpooled, stages: [[32, 0], [32, 1], [64, 1]]}

deep:
  <<: *base
  config:
    <<: *config
    model: {<<: *model, stages: [[16, 1], [32, 2], [64, 2]]}

full-resolution:
  <<: *base
  config:
    <<: *config
    model: {<<: *model, first_stage: full, stages: [[32, 0], [32, 1], [64, 1]]}
