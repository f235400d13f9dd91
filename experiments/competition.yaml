# The competition's 8M steps, with the same settings for every game, sized for 2 hours on 2 cores.
# It trains on a GPU if there is a usable one. docs/benchmarks.md has its scores, and the search
# that chose it. The pretrained agents came from this file, so copy it to try other settings.

competition:
  env: stacked_procgen_env
  run: PPO
  stop:
    timesteps_total: 8000000
    time_total_s: 7200

  checkpoint_at_end: true
  keep_checkpoints_num: 3

  config:
    env_config:
      env_name: coinrun
      distribution_mode: easy
      num_levels: 0
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    revisit_limit: 50

    # The first stage keeps the frame's detail. Width and depth are where the image is small.
    model:
      custom_model: impala_cnn_compact
      custom_model_config:
        channels: [16, 32, 64, 96]
        num_blocks: [0, 0, 1, 1]
        strided: false
        global_pooling: true
        feature_rms: 0.25

    num_envs_per_env_runner: 128
    train_batch_size: 4096
    minibatch_size: 256
    num_epochs: 1
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0  # By the steps or the clock, whichever runs out first.
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5

    gamma: 0.996
    lambda: 0.85
    normalize_rewards: true
    clip_param: 0.2
    entropy_coeff: [[0, 0.01], [8000000, 0.002]]
    kl_coeff: 0.0
    hl_gauss: {}
    vf_clip_param: null
    vf_loss_coeff: 0.25
    gvf: {loss_coeff: 2}

    evaluation_config:
      temperature: 0.5
