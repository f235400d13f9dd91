# The best recipe that we know for one hour on 2 cores, with the same settings for every game.
# docs/benchmarks.md has its scores, and what else was tried.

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

    # A fifth of the IMPALA CNN's arithmetic, and one epoch instead of three.
    model:
      custom_model: impala_cnn_compact
      custom_model_config:
        global_pooling: true
    num_epochs: 1

    # Small batches and Muon win back what those two cost in samples.
    num_envs_per_env_runner: 64
    train_batch_size: 4096
    minibatch_size: 512
    muon: true
    lr: 3.0e-3
    lr_final_factor: 0  # By the clock, so it suits any machine and any time_total_s.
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

    evaluation_config:
      temperature: 0.5
