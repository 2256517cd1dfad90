"""Running a command as a user would, with a time limit and no process left behind."""

import contextlib
import os
import signal
import subprocess
import tempfile
from typing import NamedTuple

from tests.support.pool import ROOT


class Finished(NamedTuple):
    status: int
    output: str


def execute(command, paths=(), cwd=None, time_limit=240, **variables):
    python_path = os.pathsep.join(map(str, [ROOT, *paths]))
    settings = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_DEVICE_MAX_CONNECTIONS": "1"}
    environment = {**os.environ, **settings, "PYTHONPATH": python_path, **variables}
    with tempfile.TemporaryFile("w+") as output:
        options = {"stdout": output, "stderr": output, "start_new_session": True}
        process = subprocess.Popen(list(map(str, command)), env=environment, cwd=cwd, **options)
        try:
            process.wait(time_limit)
        except subprocess.TimeoutExpired:
            process.terminate()  # torchrun passes it on to its ranks
            process.wait(30)
            output.write("\nran past its time limit")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        output.seek(0)
        return Finished(process.returncode, output.read())
