# Only smoke-tested: one small update has been run, never the whole experiment.
# Google Research Football's easiest academy task, from the minimap, paid for goals only.
# The settings are close to those of Kurach et al. (2020).

ppo-football:
  env: gfootball/academy_empty_goal_close-v1
  run: PPO
  stop:
    timesteps_total: 1000000
  config:
    num_gpus_per_learner: 1
    num_envs_per_env_runner: 8
    train_batch_size: 4096
    minibatch_size: 512
    num_epochs: 2
    lr: 3.4e-4
    gamma: 0.993
    lambda: 0.95
    clip_param: 0.08
    vf_clip_param: 0.08
    vf_loss_coeff: 0.5
    entropy_coeff: 0.003
    kl_coeff: 0
    grad_clip: 0.64
