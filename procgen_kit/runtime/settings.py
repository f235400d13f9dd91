"""Environment variables that Ray reads when it is imported, and that its processes inherit."""

import os
import secrets

_ALWAYS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # Under `uv run`, Ray would upload the working folder.
    "RAY_DISABLE_DOCKER_CPU_WARNING": "1",
    "RAY_BACKEND_LOG_LEVEL": "fatal",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",  # Relative paths in a plug-in keep their meaning.
    "RAY_AIR_NEW_OUTPUT": "0",
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_SIGINT_HANDLER": "1",
}
_LOOPBACK_ONLY = {
    # Despite its name, this is what keeps every listener on loopback, on Linux too.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_enable_worker_prestart": "0",  # Idle workers only take memory.
}


def apply_ray_settings() -> None:
    """Call this before anything imports Ray."""
    os.environ.update(_ALWAYS | _LOOPBACK_ONLY)
    # A token for this launch alone. Otherwise Ray keeps one in the user's home.
    os.environ.update(RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=secrets.token_hex(32))
