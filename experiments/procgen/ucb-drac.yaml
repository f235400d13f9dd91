# DrAC with a bandit that picks the augmentation.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

ucb-drac:
  env: procgen_env_wrapper
  run: UCB-DrAC
  stop: {timesteps_total: 8000000}
  keep_checkpoints_num: 3
  config:
    env_config: {env_name: coinrun, num_levels: 200}
    model: {custom_model: impala_cnn_torch}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 64
    train_batch_size: 16384
    minibatch_size: 2048
    num_epochs: 3
    lr: 5e-4
    adam_epsilon: 1e-5
    grad_clip: 0.5
    gamma: 0.999
    lambda: 0.95
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.25
    entropy_coeff: 0.01
    kl_coeff: 0
    augmentations: [crop, random_conv, grayscale, flip, rotate, cutout_black, cutout, color_jitter]
    augmentation_pad: 12
    ucb_coeff: 0.1
    evaluation_interval: 25
    evaluation_duration: 100
