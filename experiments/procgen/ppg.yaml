# Phasic policy gradient with two networks.
# As in the authors' code, neither the gradient nor the value is clipped.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

ppg:
  env: procgen_env_wrapper
  run: PPG
  stop: {timesteps_total: 8000000}
  keep_checkpoints_num: 3
  checkpoint_buffers: false   # The auxiliary buffer is gigabytes of frames.
  config:
    env_config: {env_name: coinrun, num_levels: 0}
    model: {custom_model: impala_cnn_torch}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 64
    train_batch_size: 16384
    minibatch_size: 2048
    num_epochs: 1
    lr: 5e-4
    gamma: 0.999
    lambda: 0.95
    normalize_rewards: true
    clip_param: 0.2
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0
    aux_interval: 32
    aux_epochs: 6
    aux_minibatch_size: 1024
