# Dropout, normalisation, and a learning rate that falls on a plateau.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

regularized:
  env: procgen_env_wrapper
  run: PPO
  stop: {timesteps_total: 8000000}
  keep_checkpoints_num: 3
  config:
    env_config: {env_name: coinrun, num_levels: 200}
    model: {custom_model: impala_cnn_torch, dropout: 0.05, normalization: group}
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
    lr_on_plateau: {patience: 1000000, factor: 0.5}
    evaluation_interval: 25
    evaluation_duration: 100
