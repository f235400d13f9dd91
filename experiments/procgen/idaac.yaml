# DAAC with features that hide how far an episode has come.
# Meant for a GPU. It has not been run to its end, so no score is claimed.

idaac:
  env: procgen_env_wrapper
  run: IDAAC
  stop: {timesteps_total: 8000000}
  keep_checkpoints_num: 3
  config:
    env_config: {env_name: coinrun, num_levels: 200}
    model: {custom_model: impala_cnn_torch}
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 64
    train_batch_size: 16384
    minibatch_size: 2048
    num_epochs: 1
    lr: 5e-4
    adam_epsilon: 1e-5
    grad_clip: 0.5
    gamma: 0.999
    lambda: 0.95
    normalize_rewards: true
    clip_param: 0.2
    vf_clip_param: 0.2
    vf_loss_coeff: 0.5
    entropy_coeff: 0.01
    kl_coeff: 0
    value_epochs: 9
    advantage_coeff: 0.25
    order_coeff: 0.001
    evaluation_interval: 25
    evaluation_duration: 100
