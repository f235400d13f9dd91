"""Experiment files from Ray 0.8 and later RLlib."""

import re

import pytest
from helpers import ROOT, experiment, make_trial

from procgen_kit.compat import keys
from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine
from procgen_kit.loading.trials import load_trials, resolve_document
from procgen_kit.options import option_names
from procgen_kit.training.preflight import prepare

LEGACY = ROOT.parent / "shared" / "legacy"


def test_old_keys_keep_their_meaning():
    trial = make_trial(
        stop={"sampler_results": {"episode_reward_mean": 5}, "num_env_steps_sampled_lifetime": 9},
        num_workers=3,
        num_envs_per_worker=2,
        num_sgd_iter=4,
        sgd_minibatch_size=32,
        num_gpus=0.3,
        lr=1.0,
        lr_schedule=[[0, 0.1], [10, 0]],
        entropy_coeff=0.5,
        entropy_coeff_schedule=None,
        vf_share_layers=True,
        timesteps_per_iteration=7,
        evaluation_num_episodes=3,
        model={"vf_share_layers": False, "custom_preprocessor": "MyPreprocessor"},
    )
    expected = {
        "num_env_runners": 3,
        "num_envs_per_env_runner": 2,
        "num_epochs": 4,
        "minibatch_size": 32,
        "num_gpus_per_learner": 0.3,
        "lr": [[0, 0.1], [10, 0]],
        "entropy_coeff": 0.5,
        "min_sample_timesteps_per_iteration": 7,
        "evaluation_duration": 3,
        "preprocessor": "MyPreprocessor",
    }
    assert expected.items() <= trial.to_dict()["config"].items()
    assert trial.config.model["vf_share_layers"] is True
    assert trial.stop == {"episode_reward_mean": 5, "timesteps_total": 9}


def test_several_gpus_become_several_learners():
    config = make_trial(num_gpus=4).config
    assert (config.num_learners, config.num_gpus_per_learner) == (4, 1)


def test_both_spellings_of_a_models_options_merge():
    model = {"custom_options": {"channels": 4}, "custom_model_config": {"hidden_size": 9}}
    trial = make_trial(model={"custom_model": "my_vision_network", **model})
    assert trial.config.model["custom_model_config"] == {"channels": 4, "hidden_size": 9}


def test_inert_keys_are_named_in_one_notice():
    model = {"custom_model": "impala_cnn_torch", "fcnet_hiddens": [3]}
    (notice,) = make_trial(
        stop={"timesteps_total": 1}, use_pytorch=False, soft_horizon=False, model=model
    ).notices
    assert "use_pytorch, soft_horizon, model.fcnet_hiddens" in notice


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"soft_horizon": True}, "soft_horizon: True is not supported. .* Remove it"),
        ({"model": {"use_attention": True}}, "GTrXL"),
        ({"num_sgd_iter": 1, "num_epochs": 2}, "means the same as num_sgd_iter"),
        ({"num_workers": 0, "model": {"custom_options": {"fcnet_hidens": [1]}}}, "Did you mean"),
        ({"log_gradients": True}, "config.log_gradients: unknown key"),
    ],
)
def test_refuses_with_what_to_write_instead(config, message):
    with pytest.raises(InputError, match=message):
        make_trial(**config)


@pytest.mark.parametrize(
    ("written", "override"), [("num_sgd_iter", "num_epochs"), ("num_epochs", "num_sgd_iter")]
)
def test_set_wins_over_either_spelling(written, override):
    (trial,) = resolve_document({"a": experiment(**{written: 3})}, [f"config.{override}=1"], [])
    assert trial.config.num_epochs == 1


@pytest.mark.parametrize(
    ("retired", "successor"),
    [
        ("BreakoutNoFrameskip-v4", "Breakout-v5"),
        ("PongDeterministic-v4", "Pong-v5"),
        ("HalfCheetah-v2", "HalfCheetah-v3"),
        ("Pendulum-v0", "Pendulum-v0"),
    ],
)
def test_retired_env_ids_work(retired, successor):
    trial = make_trial(retired)
    assert trial.experiment.env == successor
    assert trial.config.clip_rewards is (True if successor.endswith("v5") else None)


def test_the_old_keys_of_dqn_and_sac_keep_their_meaning():
    config = make_trial(
        run="DQN",
        buffer_size=7000,
        learning_starts=9,
        prioritized_replay_alpha=0.5,
        final_prioritized_replay_beta=1,
        exploration_config={"final_epsilon": 0.1, "epsilon_timesteps": 50},
    ).config
    buffer = config.replay_buffer_config
    assert (buffer.type, buffer.capacity, buffer.alpha) == ("prioritized", 7000, 0.5)
    assert (buffer.beta, config.epsilon) == ([(0, 0.4), (20_000, 1)], [(0, 1), (50, 0.1)])
    assert config.num_steps_sampled_before_learning_starts == 9
    networks = {"Q_model": {"fcnet_hiddens": [5]}, "policy_model": {"fcnet_hiddens": [5]}}
    config = make_trial(run="SAC", optimization={"entropy_learning_rate": 0.5}, **networks).config
    assert (config.alpha_lr, config.model["custom_model_config"]) == (0.5, {"fcnet_hiddens": [5]})
    with pytest.raises(InputError, match="share one `model`"):
        make_trial(run="SAC", **networks | {"Q_model": {"fcnet_hiddens": [6]}})


def test_every_renaming_leads_to_a_real_key():
    accepted = {
        key for run in ("PPO", "DQN") for key in option_names(type(make_trial(run=run).config))
    } | {"model.vf_share_layers"}
    assert {r.to for r in keys.CONFIG.values() if isinstance(r, keys.Renamed)} <= accepted


@pytest.mark.skipif(not LEGACY.is_dir(), reason="other people's files are not in this repository")
def test_competitors_files_pass_or_name_what_is_missing():
    passed = 0
    for file in sorted([*LEGACY.glob("kit/*.yaml"), *LEGACY.glob("rllib/*.yaml")]):
        try:
            passed += bool(prepare(load_trials(file), Machine(2, 0)))
        except InputError as error:
            missing = re.search(r"there is no (algorithm|env|model) called '(.+?)'", str(error))
            assert missing, error  # noqa: PT017
            assert missing[2] in file.read_text()
    assert passed >= 24


@pytest.mark.parametrize(
    "override", ["lr_schedule=null", "use_kl_loss=true", "num_workers=0", "model_config={}"]
)
def test_setting_an_old_key_changes_nothing_else(override):
    written = experiment(
        lr=0.1, kl_coeff=0, model={"custom_model": "mlp", "vf_share_layers": False}
    )
    plain, changed = (resolve_document({"a": written}, o, []) for o in ([], [f"config.{override}"]))
    assert changed[0].config == plain[0].config
