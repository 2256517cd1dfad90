"""Imports the heavy libraries once, and then forks a run of start.py for each line of JSON on its input.

A line gives the arguments, the folder to run in and the file to log to. The answer is a line with the exit status.
"""

import contextlib
import gc
import importlib
import json
import os
import select
import signal
import sys
import traceback

from tests.host import start

_TIME_LIMIT = 120
_LIBRARIES = "datasets peft scipy.linalg torch.distributed.checkpoint torch.utils.cpp_extension torch.utils.tensorboard"


def serve():
    """Returns only in a child."""
    for name in _LIBRARIES.split():
        importlib.import_module(name)
    gc.freeze()
    for line in sys.stdin:
        arguments, folder, log = json.loads(line)
        if not (child := os.fork()):
            os.setsid()
            os.chdir(folder)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
            os.dup2(output, 1)
            os.dup2(output, 2)
            return arguments
        select.select([ended := os.pidfd_open(child)], [], [], _TIME_LIMIT)
        os.close(ended)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child, signal.SIGKILL)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
    os._exit(0)


if __name__ == "__main__":
    sys.argv[1:] = serve()
    status = 0
    try:
        start.main()
    except SystemExit as stop:
        status = int(bool(stop.code))
    except BaseException:
        traceback.print_exc()
        status = 1
    sys.stdout.flush()
    os._exit(status)  # tearing the interpreter down takes as long as the training
