# Only smoke-tested: one small update has been run, never the whole experiment.
# Atari from pixels with the Nature CNN, and the usual settings after Schulman et al. (2017).

ppo-pong:
  env: Pong-v5
  run: PPO
  stop:
    timesteps_total: 10000000
  config:
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 8
    train_batch_size: 1024
    minibatch_size: 256
    num_epochs: 4
    lr: [[0, 2.5e-4], [10000000, 0]]
    adam_epsilon: 1e-5
    lambda: 0.95
    clip_param: 0.1
    vf_clip_param: 0.1
    vf_loss_coeff: 0.5
    vf_loss_halved: true
    entropy_coeff: 0.01
    kl_coeff: 0
    grad_clip: 0.5
    clip_rewards: true
