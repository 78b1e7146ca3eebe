"""All that needs a GPU, in ten minutes and one report. `make gpu` runs it.

    python -m benchmarks.gpu [--device cpu]

A part that fails or runs out of time is reported as such, and the next one starts. On the CPU every part runs at a
small size, and its figures mean nothing.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from threading import Timer

import psutil
import torch

SECONDS = 580


def parts(device):
    """Each has a title, a command, and the most seconds that it may take. What one leaves over goes to the last."""
    gpus = min(torch.cuda.device_count(), 8) if device == "cuda" else 2

    def on_ranks(count, *module):
        return ["torch.distributed.run", "--standalone", f"--nproc-per-node={count}", "-m", *module, "--device", device]

    small = ["--tokens=70", "--cp=2", "--repeats=1"] if device == "cpu" else ["--repeats=3"]
    tests = "tests/runtime/kernels/device/" + ("test_hardware.py" if device == "cuda" else "test_calls.py")
    return [
        ("Kernels, their rates and transfers", on_ranks(gpus, "runtime", "check"), 150),
        ("One rank of eight beside the fastest kernel", ["benchmarks.one_gpu", "--device", device, *small], 170),
        ("`fit` beside a measured step", on_ranks(gpus, "benchmarks.gpu.fit"), 50),
        ("Models beside one process", on_ranks(max(gpus, 2), "benchmarks.gpu.models"), 100),
        ("Hardware tests", ["pytest", "-q", "--tb=short", "-m", "not npu", tests], SECONDS),
    ]


def run(command, seconds, say):
    """How the command ended."""
    environment = {"OMP_NUM_THREADS": "1"} | os.environ | {"PYTHONUNBUFFERED": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with psutil.Popen([sys.executable, "-m", *command], env=environment, **pipes) as process:

        def stop():
            for each in [*process.children(recursive=True), process]:
                each.kill()

        (timer := Timer(seconds, stop)).start()
        for line in process.stdout:
            say("    " + line.rstrip())
        in_time = timer.is_alive()
        timer.cancel()
        return "out of time" if not in_time else "failed" if process.wait() else "ok"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. To try the command without one, add --device cpu.")
    deadline, outcomes = time.monotonic() + SECONDS, {}
    with options.report.open("w", encoding="utf-8") as report:

        def say(text):
            for file in (sys.stdout, report):
                print(text, file=file, flush=True)

        say(f"# seqplan on {torch.cuda.get_device_name() if options.device == 'cuda' else 'a CPU, as a trial'}")
        for title, command, seconds in parts(options.device):
            say(f"\n## {title}\n")
            outcomes[title] = run(command, min(seconds, deadline - time.monotonic()), say)
        say("\n## Summary\n\n" + "\n".join(f"- {title}: {outcome}" for title, outcome in outcomes.items()))
    print(f"\nWrote {options.report}.")
    sys.exit(set(outcomes.values()) != {"ok"})


if __name__ == "__main__":
    main()
