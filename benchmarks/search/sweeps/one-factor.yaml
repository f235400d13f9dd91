# The changes to the CPU hour's recipe that cost time, one at a time, for a million steps.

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

wide:
  <<: *base
  config:
    <<: *config
    model: {custom_model: search_cnn, stages: [[32, 0], [64, 1], [128, 1]]}

auxiliary-phase:
  <<: *base
  run: PPG
  config:
    <<: *config
    model: {custom_model: search_cnn, vf_share_layers: true}
    detach_critic: false
    aux_interval: 8
    aux_epochs: 1

two-epochs:
  <<: *base
  config: {<<: *config, num_epochs: 2}

unpooled:
  <<: *base
  config:
    <<: *config
    model: {custom_model: search_cnn, first_stage: unpooled, stages: [[32, 0], [32, 1], [64, 1]]}

deep:
  <<: *base
  config:
    <<: *config
    model: {custom_model: search_cnn, stages: [[16, 1], [32, 2], [64, 2]]}

full-first-stage:
  <<: *base
  config:
    <<: *config
    model: {custom_model: search_cnn, first_stage: full, stages: [[32, 0], [32, 1], [64, 1]]}
