# After the winner of the competition's sample-efficiency track. Its buffer takes 11 GB.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

sample-efficiency:
  env: stacked_procgen_env
  run: PPG
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  keep_checkpoints_num: 3
  checkpoint_buffers: false   # The auxiliary buffer is gigabytes of frames.
  config:
    env_config: {env_name: coinrun, num_levels: 0, num_frames: 2}
    model: {custom_model: impala_cnn_torch, channels: [32, 48, 64], dropout: 0.1, vf_share_layers: true}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 875
    train_batch_size: 14000
    minibatch_size: 1750
    num_epochs: 1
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
    detach_critic: false
    aux_interval: 32
    aux_epochs: 2
    aux_augmentations: [translate]
