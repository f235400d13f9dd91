# impala-baseline.yaml with every speed-up for a GPU. It has never run on one.

impala-baseline-gpu:
  env: procgen_env_wrapper
  run: PPO
  stop:
    timesteps_total: 8000000

  checkpoint_freq: 25
  checkpoint_at_end: true
  keep_checkpoints_num: 5

  config:
    env_config:
      env_name: coinrun
      distribution_mode: easy
      num_levels: 0

    model:
      custom_model: impala_cnn_torch
      custom_model_config: {channels: [16, 32, 32], hidden_size: 256}

    num_gpus_per_learner: 1
    mixed_precision: true
    torch_compile: true
    cuda_graphs: true
    overlap_inference: true
    num_env_runners: 0
    num_envs_per_env_runner: 64
    rollout_fragment_length: 256
    train_batch_size: 16384
    minibatch_size: 2048
    num_epochs: 3

    lr: 5.0e-4
    adam_epsilon: 1.0e-5
    grad_clip: 0.5
    gamma: 0.999
    lambda: 0.95
    normalize_rewards: true
    normalize_rewards_gamma: 0.99

    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.5
    vf_loss_halved: true
    entropy_coeff: 0.01
    kl_coeff: 0.0
