# long.yaml with what won in optimisation.yaml and auxiliary-tasks.yaml, on a second seed.

base: &base
  env: stacked_procgen_env
  run: PPO
  stop: {timesteps_total: 4000000}
  keep_checkpoints_num: 1
  config: &config
    seed: 1
    env_config: &env
      env_name: chaser
      distribution_mode: easy
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    model:
      custom_model: impala_cnn_compact
      channels: [16, 32, 64, 96]
      num_blocks: [0, 0, 1, 1]
      strided: false
      global_pooling: true
      feature_rms: 0.25
    revisit_limit: 50
    num_envs_per_env_runner: 128
    train_batch_size: 4096
    minibatch_size: 256
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.996
    lambda: 0.85
    normalize_rewards: true
    clip_param: 0.2
    hl_gauss: {}
    gvf: {loss_coeff: 2}
    vf_clip_param: null
    vf_loss_coeff: 0.25
    entropy_coeff: [[0, 0.01], [4000000, 0.002]]
    kl_coeff: 0.0

short:
  <<: *base
  stop: {timesteps_total: 2000000}
  config:
    <<: *config
    env_config: {<<: *env, env_name: {grid_search: [plunder, miner]}}
    entropy_coeff: [[0, 0.01], [2000000, 0.002]]
