# One hour or less on 2 cores, with the same settings for every game. It is competition.yaml with
# a network of half the cost, stopped by the clock. docs/benchmarks.md has its scores.

cpu-hour:
  env: stacked_procgen_env
  run: PPO
  stop:
    time_total_s: 3600

  checkpoint_at_end: true
  keep_checkpoints_num: 3

  config:
    env_config:
      env_name: starpilot
      distribution_mode: easy
      num_levels: 0
      reduced_actions: true
      num_frames: 2
      frame_difference: true
    revisit_limit: 50

    # A fifth of the IMPALA CNN's arithmetic, and one epoch instead of three.
    model:
      custom_model: impala_cnn_compact
      custom_model_config:
        global_pooling: true
        feature_rms: 0.25
    num_epochs: 1

    # Small batches and Muon win back what those two cost in samples.
    num_envs_per_env_runner: 128
    train_batch_size: 4096
    minibatch_size: 256
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0  # By the clock, so it suits any machine and any time_total_s.
    weight_decay: 0.05
    adam_epsilon: 1.0e-5
    grad_clip: 0.5

    gamma: 0.996
    lambda: 0.85
    normalize_rewards: true
    clip_param: 0.2
    entropy_coeff: 0.01
    kl_coeff: 0.0
    hl_gauss: {}
    vf_clip_param: null
    vf_loss_coeff: 0.25
    gvf: {loss_coeff: 2}

    evaluation_config:
      temperature: 0.5
