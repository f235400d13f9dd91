# Only smoke-tested: one small update has been run, never the whole experiment.
# Hopper that pays its summed reward every 10 steps, with PPO's usual settings for MuJoCo.

ppo-delayed-hopper:
  env: delayed_mujoco
  run: PPO
  stop:
    timesteps_total: 1000000
  config:
    env_config: {task: Hopper-v5, delay: 10}
    model: {fcnet_hiddens: [64, 64]}
    num_envs_per_env_runner: 4
    train_batch_size: 2048
    minibatch_size: 64
    num_epochs: 10
    lr: [[0, 3e-4], [1000000, 0]]
    adam_epsilon: 1e-5
    lambda: 0.95
    clip_param: 0.2
    vf_clip_param: null
    vf_loss_coeff: 0.5
    kl_coeff: 0
    grad_clip: 0.5
    observation_filter: MeanStdFilter
    normalize_rewards: true
