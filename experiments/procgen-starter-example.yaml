# PPO on coinrun in a few minutes on 2 cores, and a tour of the options.
#
#   ./run.sh --train                            trains this file
#   ./run.sh --train --set config.lr=1e-4       changes one key for this run
#   procgen-kit check -f FILE                   validates a file and shows every key
#
# docs/experiments.md has the whole list. For a serious score, start from competition.yaml.

procgen-starter-example:      # The name. Results go to ~/ray_results/<name>/<trial>/.
  env: procgen_env_wrapper    # See `procgen-kit list envs`. CartPole-v1 and the like work too.
  run: PPO                    # See `procgen-kit list algorithms`.

  stop:                       # The first of these to be reached ends the run.
    timesteps_total: 204800   # Game steps. Never exceeded.
    time_total_s: 260         # A slower machine stops here instead.
    # episode_reward_mean: 7

  checkpoint_freq: 25         # In iterations. There is also one at least every 5 minutes.
  checkpoint_at_end: true
  keep_checkpoints_num: 5

  config:
    seed: null                # A number makes the run repeatable. Null draws one and records it.

    env_config:
      # bigfish, bossfight, caveflyer, chaser, climber, coinrun, dodgeball, fruitbot,
      # heist, jumper, leaper, maze, miner, ninja, plunder or starpilot.
      env_name: coinrun
      distribution_mode: easy        # Or hard. Some games have extreme, memory or exploration.
      num_levels: 0                  # 0 is all levels. The generalisation track trains on 200.
      start_level: 0
      center_agent: true
      paint_vel_info: false
      use_generated_assets: false
      use_sequential_levels: false
      use_backgrounds: true
      restrict_themes: false
      use_monochrome_assets: false

    model:
      custom_model: my_vision_network   # In models/. See `procgen-kit list models`.
      custom_model_config: {}           # The model's own options, such as {channels: 32}.

    # Sampling. Each iteration plays train_batch_size steps, spread over all the envs.
    num_env_runners: 0            # Extra processes that sample. 0 is fastest on a few cores.
    num_envs_per_env_runner: 64
    train_batch_size: 4096
    revisit_limit: 50             # Truncates a training episode that keeps repeating its frames.
    # device: cpu                 # By default a usable NVIDIA GPU is taken.

    # Learning. Each batch is gone over num_epochs times, one minibatch to a gradient step.
    num_epochs: 1
    minibatch_size: 256
    muon: true                    # False trains every weight by Adam, for which lr 5e-4 suits.
    lr: 3e-3                      # Or a schedule over game steps: [[0, 3e-3], [2e5, 1e-3]].
    lr_final_factor: 0            # Anneals lr to this share of itself as the run nears its stop.
    weight_decay: 0.05
    grad_clip: 0.5
    gamma: 0.99                   # The discount.
    lambda: 0.85                  # GAE: lower trusts the critic more.
    normalize_rewards: true       # For learning only. Results always show the game's own reward.
    normalize_values: false

    # PPO's loss.
    clip_param: 0.2               # How far a batch may move an action's probability ratio.
    dual_clip_param: null         # Such as 3: bounds the loss where the advantage is negative.
    vf_clip_param: null           # Such as 0.2: how far a batch may move a value.
    vf_loss_coeff: 0.25
    entropy_coeff: 0.01           # Keeps the policy exploring. Takes a schedule too.
    kl_coeff: 0                   # Above 0, adds a KL penalty that adapts towards kl_target.

    evaluation_config:            # What differs in rollout.
      explore: true               # False would always take the most likely action.
