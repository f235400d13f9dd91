"""What procgen_kit/rllib and procgen_kit/runtime assume of Ray. Look here first on an upgrade."""

import inspect
import pkgutil

import pytest
from ray._private import ray_constants, services
from ray._private.node import Node
from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.algorithm_config import AlgorithmConfig
from ray.rllib.core.learner.learner import Learner
from ray.rllib.env.env_runner import EnvRunner
from ray.rllib.utils import compression, serialization
from ray.tune.execution.class_cache import _ActorClassCache

from procgen_kit.rllib.algorithm import DenseAlgorithm
from procgen_kit.rllib.learner import DenseLearner
from procgen_kit.rllib.runner import DenseEnvRunner
from procgen_kit.runtime.ray_internals import set_iteration, without_runtime_env


def test_our_classes_are_complete_rllib_classes():
    for ours, theirs in (
        (DenseAlgorithm, Algorithm),
        (DenseLearner, Learner),
        (DenseEnvRunner, EnvRunner),
    ):
        assert issubclass(ours, theirs)
        assert not inspect.isabstract(ours)


def test_the_private_names_that_we_set_or_override_exist():
    assert AlgorithmConfig()._dont_auto_sync_env_runner_states is False
    assert "self.configure_optimizers()" in inspect.getsource(Learner.build)


def test_the_iteration_and_the_decoders_are_where_we_set_them():
    trainable = object.__new__(Algorithm)
    set_iteration(trainable, 7)
    assert trainable.iteration == 7
    assert "pickle.loads(" in inspect.getsource(compression.unpack)
    assert "np.load(" in inspect.getsource(serialization._deserialize_ndarray)


def test_start_up_goes_through_the_names_that_we_replace():
    head = inspect.getsource(Node.start_head_processes)
    assert "self.start_api_server(" in head
    assert "self.start_monitor()" in head
    assert "utils.get_dashboard_dependency_error()" in inspect.getsource(services.start_raylet)
    assert "--num_prestart_python_workers=" in inspect.getsource(services.start_raylet)
    assert "ConsolePopen(" in inspect.getsource(services.start_ray_process)
    assert "utils.set_sigterm_handler(" in inspect.getsource(Node._register_shutdown_hooks)
    assert "ray_constants.SETUP_WORKER_FILENAME" in inspect.getsource(Node.__init__)


def test_tunes_actors_can_do_without_a_runtime_env():
    with without_runtime_env():
        actor = _ActorClassCache().get(DenseAlgorithm)
    assert not actor._default_options["runtime_env"].get("env_vars")


def test_our_settings_keep_ray_on_loopback_with_authentication():
    from ray._raylet import AuthenticationMode, get_authentication_mode

    assert not ray_constants.ENABLE_RAY_CLUSTER
    assert services.get_node_ip_address() == "127.0.0.1"
    assert get_authentication_mode() == AuthenticationMode.TOKEN


@pytest.mark.parametrize(
    "name",
    [
        "ray.air._internal.usage:tag_callbacks",
        "ray.experimental.internal_kv:_internal_kv_get",
        "ray.experimental.internal_kv:_internal_kv_put",
        "ray.rllib.core.models.catalog:Catalog._get_encoder_config",
        "ray.rllib.core.models.torch.base:TorchModel._forward",
        "ray.rllib.core.learner.learner_group:_get_backend_config",
    ],
)
def test_the_private_functions_that_we_call_or_replace_exist(name):
    assert callable(pkgutil.resolve_name(name))


@pytest.mark.parametrize(
    ("ours", "method"),
    [
        ("learner:DenseLearner", "_make_modules_ddp_if_necessary"),
        ("schedulers:RunPBT", "_exploit"),
        ("schedulers:RunPBT", "_get_new_config"),
        ("stock_algorithm:StockRun", "_get_env_id_and_creator"),
    ],
)
def test_the_private_methods_that_we_override_exist(ours, method):
    assert hasattr(pkgutil.resolve_name(f"procgen_kit.rllib.{ours}").__base__, method)
