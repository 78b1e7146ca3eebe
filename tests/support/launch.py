"""Start a program on several ranks, as a user would."""

import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
from multiprocessing.connection import wait
from pathlib import Path

from tests.support.pool import forking

ROOT = Path(__file__).resolve().parents[2]
SECONDS = 400


def torchrun(*arguments):
    """What two ranks printed. They import this checkout, and are ended if they take too long."""
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, "env": environment, "cwd": ROOT}
    with subprocess.Popen([*command, *map(str, arguments)], **options) as launcher:
        try:
            out, errors = launcher.communicate(timeout=SECONDS)
        except subprocess.TimeoutExpired:
            # torchrun ends its ranks when it is asked to stop.
            launcher.send_signal(signal.SIGTERM)
            out, errors = launcher.communicate(timeout=60)
    assert launcher.returncode == 0, f"{out}\n{errors[-4000:]}"
    return out


def forked_run(*arguments, ranks=2):
    """As `torchrun`, with its variables and its store, but on ranks that have imported the libraries already."""
    from torch.distributed import TCPStore

    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": store.port, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    variables |= {"TORCHELASTIC_USE_AGENT_STORE": True, "TORCHELASTIC_RESTART_COUNT": 0}
    with tempfile.TemporaryDirectory() as folder:
        logs = Path(folder, "out"), Path(folder, "errors")
        each = [(arguments, variables | {"RANK": rank, "LOCAL_RANK": rank}, logs) for rank in range(ranks)]
        statuses = _run_all([forking().Process(target=_run_main, args=own) for own in each])
        out, errors = (log.read_text() for log in logs)
    assert statuses == [0] * ranks, f"{statuses}\n{out}\n{errors[-4000:]}"
    return out


def _run_all(processes):
    """Their exit statuses. Once one has failed, the others are ended."""
    for process in processes:
        process.start()
    running, deadline = processes, time.monotonic() + SECONDS
    while running and time.monotonic() < deadline and not any(process.exitcode for process in processes):
        wait([process.sentinel for process in running], 1)
        running = [process for process in running if process.is_alive()]
    for process in running:
        process.kill()
        process.join()
    return [process.exitcode for process in processes]


def _run_main(arguments, variables, logs):
    os.environ.update({name: str(value) for name, value in variables.items()})
    os.chdir(ROOT)
    for stream, log in zip((sys.stdout, sys.stderr), logs, strict=True):
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), stream.fileno())
    is_module = arguments[0] == "-m"
    sys.argv = [str(argument) for argument in arguments[is_module:]]
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, str(Path(sys.argv[0]).resolve().parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
