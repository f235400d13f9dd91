"""A script that stands in for Ray's setup_worker.py, which hands Python's path to a shell unquoted.

With a space in that path, no worker would ever start. Ray's also imports Ray only to start Python
again, which is needless for a worker without a runtime environment.
"""

import argparse
import gc
import runpy
import shlex
import sys

if __name__ == "__main__":
    del sys.path[0]  # This folder's modules must not shadow others.
    parser = argparse.ArgumentParser()
    parser.add_argument("--serialized-runtime-env-context", dest="context")
    parser.add_argument("--language")
    ours, workers = parser.parse_known_args()
    if ours.language == "PYTHON" and ours.context in (None, "", "{}"):
        gc.set_threshold(50_000)  # As in the command: imports make a million lasting objects.
        sys.argv = workers
        runpy.run_path(workers[0], run_name="__main__")
    else:
        from ray._private.runtime_env.context import RuntimeEnvContext
        from ray.core.generated.common_pb2 import Language

        context = RuntimeEnvContext.deserialize(ours.context or "{}")
        if context.py_executable == sys.executable:
            context.py_executable = shlex.quote(sys.executable)
        context.exec_worker(workers, Language.Value(ours.language))
