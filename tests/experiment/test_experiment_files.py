import itertools
import json

import pytest
from helpers import ROOT, STARTER, experiment, kit, make_trial, skip_without_extras, write
from hypothesis import given, settings
from hypothesis import strategies as st
from recorded import data_for

from procgen_kit.errors import InputError
from procgen_kit.experiment.machine import Machine, cpus_needed, fit, gpus_needed
from procgen_kit.experiment.variants import flattened
from procgen_kit.experiment.yaml_text import dump_yaml, parse_yaml
from procgen_kit.loading.trials import load_trials, resolve_document
from procgen_kit.training.preflight import prepare

BASELINE = ROOT / "experiments" / "impala-baseline.yaml"
seeded = settings(max_examples=300, derandomize=True, deadline=None, database=None)


@pytest.mark.parametrize("file", sorted(ROOT.glob("experiments/**/*.yaml")), ids=lambda f: f.name)
def test_shipped_file_is_valid_and_resolves_to_itself(file):
    with skip_without_extras():
        trials = [
            t.with_values(data_for(t.experiment.run, t.experiment.env)) for t in load_trials(file)
        ]
        trials = prepare(trials, Machine(2, 0))
    for trial in trials:
        text = dump_yaml({trial.name: trial.to_dict()})
        (again,) = resolve_document(parse_yaml(text), [], [])
        assert again.to_dict() == trial.to_dict()
        assert len(again.notices) == bool(trial.scheduler)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("config.gama=0.9", "config.gama: unknown key. Did you mean 'gamma'?"),
        ("config.lamda=0.9", "Did you mean 'lambda'?"),
        (
            "stop.timestep_total=5",
            "stop.timestep_total: unknown key. Did you mean 'timesteps_total'?",
        ),
        (
            "config.env_config.num_level=5",
            "env_config.num_level: unknown key. Did you mean 'num_levels'",
        ),
        ("config.model.custom_modle=mlp", "Did you mean 'custom_model'?"),
        ("config.model.custom_model_config.chanels=4", "Did you mean 'channels'?"),
        ("config.model.custom_model=impala_cnn_toch", "Did you mean 'impala_cnn_torch'?"),
        ("config.evaluation_config.explor=false", "Did you mean 'explore'?"),
        (
            "config.evaluation_config.env_config.levels=1",
            "evaluation_config: config.env_config.levels",
        ),
        ("checkpoint_frq=1", "Did you mean 'checkpoint_freq'?"),
        ("run=ppo", "Did you mean 'PPO'?"),
        ("env=CartPol-v1", "Did you mean 'CartPole-v1'?"),
        ("config.gamma=1.5", "config.gamma: should be less than or equal to 1, but is 1.5"),
        ("config.gamma=.nan", "config.gamma"),
        ("config.num_epochs=true", "config.num_epochs: should be a number"),
        ("config.num_epochs=2.5", "config.num_epochs"),
        ("config.lr=fast", "config.lr: should be a number"),
        ("config.lr=-1", "config.lr: should be a number of at least 0"),
        ("config.lr=[[5, 1], [2, 0]]", "rising order"),
        ("config.minibatch_size=99999", "larger than train_batch_size"),
        ("stop.timesteps_total=8,000,000", "should be a number"),
        ("stop.timesteps_total=0", "above 0"),
        ("stop.evaluation/episode_reward_mean=1", "without config.evaluation_interval"),
        ("config=3", "config: should hold"),
        ("config.lr.x=3", "not a section"),
        ("config.lr", "PATH=VALUE"),
        ("config.lr={grid_search: []}", "at least one value"),
    ],
)
def test_error_names_the_file_the_key_and_the_fix(override, message):
    with pytest.raises(InputError) as error:
        load_trials(STARTER, [override])
    assert str(error.value).startswith(f"{STARTER}: ")
    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("5e-4", 5e-4),
        ("8E6", 8e6),
        ("8_000_000", 8_000_000),
        ("010", 10),
        ("True,", True),
        ("False,", False),
        ("None", None),
        ("[1e-4, .5]", [1e-4, 0.5]),
        ("2020-01-01", "2020-01-01"),
        ("'5e-4'", "5e-4"),
    ],
)
def test_values_mean_what_people_mean(text, value):
    assert parse_yaml(f"key: {text}") == {"key": value}
    assert parse_yaml(dump_yaml({"key": value})) == {"key": value}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    file = tmp_path / "windows.yaml"
    file.write_bytes(STARTER.read_text().replace("\n", "\r\n").encode(encoding))
    assert load_trials(file) == load_trials(STARTER)


def test_a_repeated_key_takes_its_last_value_with_a_notice_if_they_differ():
    notices = []
    assert parse_yaml("a: 1\nb: x\na: 2\nb: 'x'", notices) == {"a": 2, "b": "x"}
    assert notices == ["'a' has different values on lines 1 and 3. The later one counts."]


def test_anchors_merge():
    document = parse_yaml("a: &base {x: 1, y: 2}\nb: {y: 3, <<: *base}")
    assert document["b"] == {"x": 1, "y": 3}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{i}: &a{i} [*a{i - 1}, *a{i - 1}]\n" for i in range(1, 30))
GRID = {"grid_search": list(range(1, 100))}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("- a list", "its top should be"),
        ("env: CartPole-v1\nrun: PPO", "its top should be"),
        ("a:\n\tenv: x", "line 2.*not tabs"),
        ("../up: {env: CartPole-v1, run: PPO}", "cannot be a folder's"),
        ("a:\n  run:\xa0PPO\n  env: x", "no-break spaces"),
        ("a: {run: PPO}", "env: is required"),
        ("a: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [*a]", "refers to a section that holds it"),
        pytest.param("[" * 5000, "nested more than", id="deep"),
        pytest.param(BOMB, "aliases are expanded", id="aliases"),
        pytest.param("#" * 300_000, "larger than", id="large"),
        pytest.param(json.dumps({"a": dict.fromkeys("abcdef", GRID)}), "1,000 trials", id="grid"),
    ],
)
def test_refuses_a_malformed_file(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_trials(write(tmp_path / "bad.yaml", text))


def test_grids_and_seeds_multiply():
    trials = load_trials(STARTER, ["config.lr={grid_search: [1e-4, 1e-3]}"], seeds=[1, 2])
    pairs = {(trial.config.lr, trial.config.seed) for trial in trials}
    assert pairs == set(itertools.product([1e-4, 1e-3], [1, 2]))
    assert len({trial.label for trial in trials}) == 4


def test_the_batch_is_a_minimum_of_whole_fragments():
    config = {"num_env_runners": 6, "num_envs_per_env_runner": 12, "rollout_fragment_length": 256}
    trial = make_trial(train_batch_size=16384, **config)
    assert trial.config.train_batch_size == 18432
    assert "18,432" in trial.notices[0]


@seeded
@given(st.data())
def test_fitting_keeps_the_envs_and_the_batch_and_always_fits(data):
    def draw(*values):
        return data.draw(st.sampled_from(values))

    machine = Machine(draw(1, 2, 3, 8, 64), draw(0, 1, 2))
    trial = make_trial(
        num_env_runners=draw(0, 1, 2, 6, 7, 500),
        num_envs_per_env_runner=draw(1, 12),
        num_cpus_per_env_runner=draw(0.5, 1, 4),
        num_cpus_for_main_process=draw(0, 1, 100),
        num_learners=draw(0, 1, 4),
        num_gpus_per_learner=draw(0, 0.3, 1),
        num_gpus_per_env_runner=draw(0, 0.1, 0.6),
    )
    fitted = fit(trial, machine)
    assert fitted.config.num_envs == trial.config.num_envs
    assert fitted.config.train_batch_size == trial.config.train_batch_size
    assert cpus_needed(fitted.config) <= machine.cpus + 1e-9
    assert gpus_needed(fitted.config) <= machine.gpus + 1e-9
    assert (fitted.config == trial.config) == (fitted.notices == trial.notices)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["grid_search", "explore", "x"]), inner, max_size=2)
    ),
    max_leaves=5,
)


@seeded
@given(st.data())
def test_any_value_anywhere_resolves_to_a_fixed_point_or_gets_our_error(data):
    base = make_trial("procgen_env_wrapper", stop={"timesteps_total": 9}).to_dict()
    keys = sorted({*flattened(base, "."), "config", "stop", "config.model", "config.env_config"})
    override = f"{data.draw(st.sampled_from(keys))}={dump_yaml(data.draw(VALUES))}"
    try:
        trials = resolve_document({"a": experiment("procgen_env_wrapper")}, [override], [])
    except InputError:
        return
    for trial in trials:
        (again,) = resolve_document(parse_yaml(dump_yaml({"a": trial.to_dict()})), [], [])
        assert again.to_dict() == trial.to_dict()


PIECES = [*"ab:-[]{},&*!|>?'\"#%\n\t 1e._", ": ", "<<: ", "&a ", "*a", "!!int ", "!!map ", "\x00"]


@seeded
@given(st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_any_text_gets_our_error(text):
    with pytest.raises(InputError):
        resolve_document(parse_yaml(text), [], [])


def test_check_prints_each_trial_as_json():
    asked = ["--set", "config.num_env_runners=512", "--set", "config.num_envs_per_env_runner=1"]
    (trial,) = json.loads(kit("check", "-f", BASELINE, *asked, "--json").stdout)
    assert {"name", "run", "env", "stop", "config", "notices"} <= trial.keys()
    assert trial["stop"] == {"timesteps_total": 8_000_000}
    assert any("Fitted to this machine" in notice for notice in trial["notices"])


def test_bad_input_exits_with_2_and_leaves_nothing(tmp_path):
    arguments = ["-f", STARTER, "--set", "config.[bold]=1", "--local-dir", tmp_path]
    process = kit("train", *arguments, status=2)
    assert "config.[bold]: unknown key" in process.stderr
    assert "Traceback" not in process.stderr
    assert not any(tmp_path.iterdir())


def test_repeats_of_several_seeds_share_none():
    seeds = [trial.config.seed for trial in load_trials(STARTER, ["num_samples=2"], [1, 2])]
    assert len(set(seeds)) == 4
    assert seeds[::2] == [1, 2]


def test_a_number_in_quotes_is_a_number():
    assert make_trial(stop={"timesteps_total": "8e6"}, lr="1e-3") == make_trial(
        stop={"timesteps_total": 8_000_000}, lr=0.001
    )


def test_a_falling_rate_needs_a_budget():
    with pytest.raises(InputError, match="lr_final_factor: needs an end"):
        make_trial(stop={"episode_reward_mean": 100}, lr_final_factor=0)
