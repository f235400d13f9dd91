# Only smoke-tested: one small update has been run, never the whole experiment.
# Pong from 4 unreliable frames of its RAM, with PPO's usual settings for Atari.

ppo-partly-observed-pong:
  env: partly_observed_atari
  run: PPO
  stop:
    timesteps_total: 10000000
  config:
    env_config: {task: Pong-v5, noise: 0.01, blank_probability: 0.2, repeat_probability: 0.2}
    model: {fcnet_hiddens: [512, 256], fcnet_activation: relu}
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
