# Release 1's CPU hour with and without fused kernels, to show that they learn alike.

fused: &base
  env: stacked_procgen_env
  run: PPO
  stop: {timesteps_total: 250000}
  keep_checkpoints_num: 1
  config: &config
    seed: {grid_search: [0, 1, 2]}
    env_config:
      env_name: {grid_search: [starpilot, fruitbot]}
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

torch:
  <<: *base
  config: {<<: *config, fused_kernels: false}
