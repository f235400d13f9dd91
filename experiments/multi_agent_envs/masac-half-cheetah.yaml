# Only smoke-tested: a few updates have been run, never the whole experiment.
# One agent moves the front leg, and another the back leg.

masac-half-cheetah:
  env: multi_agent_mujoco
  run: MASAC
  stop: {timesteps_total: 1e6}
  config:
    env_config: {robot: HalfCheetah, partition: 2x3}
    policies: separate
    num_envs_per_env_runner: 4
    train_batch_size: 256
    lr: 3e-4
    gamma: 0.99
    model: {fcnet_hiddens: [256, 256], fcnet_activation: relu}
