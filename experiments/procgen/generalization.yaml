# After the winner of the competition's generalisation track. Its buffer takes 23 GB;
# aux_buffer_size makes it smaller.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

generalization:
  env: stacked_procgen_env
  run: PPG
  stop: {timesteps_total: 8000000, time_total_s: 7200}
  keep_checkpoints_num: 3
  checkpoint_buffers: false   # The auxiliary buffer is gigabytes of frames.
  config:
    env_config: {env_name: coinrun, num_levels: 200, num_frames: 2, frame_difference: true}
    model: {custom_model: impala_cnn_torch, channels: [32, 64, 64], hidden_size: 512, vf_share_layers: true}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 112
    train_batch_size: 28672
    minibatch_size: 3584
    num_epochs: 1
    lr: [[0, 5e-4], [8e6, 5e-5]]
    adam_epsilon: 1e-5
    grad_clip: 0.5
    gamma: 0.996
    lambda: 0.95
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.25
    entropy_coeff: 0.01
    kl_coeff: 0
    detach_critic: false
    aux_interval: 32
    aux_epochs: 6
    aux_augmentations: [crop, cutout]
    evaluation_config: {temperature: 0.5}
    evaluation_interval: 25
    evaluation_duration: 100
