# A penalty on repeated observations, as a dense reward in a maze.

penalty-0.05: &base
  env: stacked_procgen_env
  run: RevisitPenaltyPPO
  stop: {timesteps_total: 1500000}
  keep_checkpoints_num: 1
  config: &config
    seed: 0
    env_config: &env
      env_name: heist
      distribution_mode: easy
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    model: {custom_model: impala_cnn_compact, global_pooling: true, feature_rms: 0.25}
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
    vf_clip_param: null
    vf_loss_coeff: 0.15
    entropy_coeff: [[0, 0.01], [1500000, 0.002]]
    kl_coeff: 0.0
    revisit_limit: 50
    gvf: {loss_coeff: 2}
    revisit_penalty: 0.05
