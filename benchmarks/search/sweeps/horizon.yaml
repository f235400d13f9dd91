# The discount on plunder, where a wrong shot costs time and so only the episode's last rewards.

base: &base
  env: search_env
  run: PPO
  stop: {timesteps_total: 3000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config: &env
      env_name: {grid_search: [plunder]}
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

gamma-0.996:
  <<: *base
  config: {<<: *config, gamma: 0.996}

gamma-0.999:
  <<: *base
  config: {<<: *config, gamma: 0.999}

gamma-0.996_hl-gauss:
  <<: *base
  config: {<<: *config, hl_gauss: {}, gamma: 0.996, vf_loss_coeff: 0.5}

gamma-0.996_flattened:
  <<: *base
  config:
    <<: *config
    gamma: 0.996
    model: {<<: *model, global_pooling: false}

gamma-0.996_hl-gauss_no-timeout:
  <<: *base
  config:
    <<: *config
    env_config: {<<: *env, reward_timeout: null}
    hl_gauss: {}
    gamma: 0.996
    vf_loss_coeff: 0.5

gamma-0.999_hl-gauss_no-timeout:
  <<: *base
  config:
    <<: *config
    env_config: {<<: *env, reward_timeout: null}
    hl_gauss: {}
    gamma: 0.999
    vf_loss_coeff: 0.5
