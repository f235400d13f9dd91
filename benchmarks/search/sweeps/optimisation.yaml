# Seven changes to the optimisation, varied together: any two meet in two of the eight settings.

base: &base
  env: stacked_procgen_env
  run: PPO
  stop: {timesteps_total: 1500000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config:
      env_name: {grid_search: [starpilot, chaser]}
      distribution_mode: easy
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    model: {custom_model: impala_cnn_compact, global_pooling: true, feature_rms: 0.25}
    num_envs_per_env_runner: 128
    train_batch_size: 4096
    minibatch_size: 512
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.996
    lambda: 0.9
    normalize_rewards: true
    clip_param: 0.2
    hl_gauss: {}
    vf_clip_param: null
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0.0

lr-0.0015_entropy-annealed_value-weight-0.15_weight-decay-0.2:
  <<: *base
  config:
    <<: *config
    lr: 1.5e-3
    entropy_coeff: [[0, 0.01], [1500000, 0]]
    vf_loss_coeff: 0.15
    weight_decay: 0.2

minibatch-256_entropy-annealed_batch-8192_weight-decay-0.2:
  <<: *base
  config:
    <<: *config
    minibatch_size: 256
    entropy_coeff: [[0, 0.01], [1500000, 0]]
    train_batch_size: 8192
    weight_decay: 0.2

lr-0.0015_minibatch-256_value-weight-0.15_batch-8192:
  <<: *base
  config:
    <<: *config
    lr: 1.5e-3
    minibatch_size: 256
    vf_loss_coeff: 0.15
    train_batch_size: 8192

lambda-0.8_value-weight-0.15_batch-8192_weight-decay-0.2:
  <<: *base
  config:
    <<: *config
    lambda: 0.8
    vf_loss_coeff: 0.15
    train_batch_size: 8192
    weight_decay: 0.2

lr-0.0015_entropy-annealed_lambda-0.8_batch-8192:
  <<: *base
  config:
    <<: *config
    lr: 1.5e-3
    entropy_coeff: [[0, 0.01], [1500000, 0]]
    lambda: 0.8
    train_batch_size: 8192

minibatch-256_entropy-annealed_lambda-0.8_value-weight-0.15:
  <<: *base
  config:
    <<: *config
    minibatch_size: 256
    entropy_coeff: [[0, 0.01], [1500000, 0]]
    lambda: 0.8
    vf_loss_coeff: 0.15

lr-0.0015_minibatch-256_lambda-0.8_weight-decay-0.2:
  <<: *base
  config:
    <<: *config
    lr: 1.5e-3
    minibatch_size: 256
    lambda: 0.8
    weight_decay: 0.2
