"""Environment variables that Ray reads when it is imported, and that its processes inherit."""

import logging
import os
import secrets
import sys

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder.
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    # Workers' output is shown, for the sake of plug-ins, but not Ray's own log lines in it.
    "RAY_DEDUP_LOGS_SKIP_REGEX": (
        r"^\[\d{4}-\d\d-\d\d .* \w+\.(cc|h):\d+:|\t(INFO|WARNING) \w+\.py:\d+ -- "
        r"|^Not importing TensorFlow|^DeprecationWarning: `|^\[Gloo\] Rank|^\[W\d+ .*\[c10d\]"
    ),
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Relative paths in a plug-in keep their meaning.
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
    "RLLIB_TEST_NO_TF_IMPORT": "1",  # RLlib would load TensorFlow in every process if it could.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",  # Only some results have an evaluation.
}
_LOOPBACK_ONLY = {
    # Despite its name, this is what keeps every listener on loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_enable_worker_prestart": "0",  # Idle workers only take memory.
    "RAY_prestart_worker_first_driver": "0",
}


_replaced: dict[str, str | None] = {}


def apply_ray_settings() -> None:
    """Call this before anything imports Ray."""
    # A token for this launch alone. Otherwise Ray keeps one in the user's home.
    private = _LOOPBACK_ONLY | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for name in private:
        _replaced.setdefault(name, os.environ.get(name))
    os.environ.update(_ALWAYS | private)
    logging.getLogger("ray.rllib.utils.framework").disabled = True  # "Not importing TensorFlow"


def allow_cluster() -> None:
    """Give back the user's own network and authentication settings, before Ray is imported."""
    for name, value in _replaced.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def worker_settings() -> dict[str, str]:
    """For a cluster's processes, which inherit nothing from this one."""
    return dict(_ALWAYS)
