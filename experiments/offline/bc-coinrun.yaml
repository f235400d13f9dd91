# Clones the starter's agent. docs/data.md has the commands that record its play.

bc-coinrun:
  env: procgen_env_wrapper
  run: BC
  stop: {training_iteration: 8}
  config:
    input: data/coinrun
    env_config: {env_name: coinrun, distribution_mode: easy}
    model: {custom_model: my_vision_network}
    num_envs_per_env_runner: 16
    train_batch_size: 128
    updates_per_round: 250
