"""One job as two torchrun nodes, which reach each other only over a link between two network namespaces."""

import re
import subprocess
from contextlib import ExitStack

import pytest

from benchmarks.namespaces import SENT_BYTES, ip, launched, two_namespaces


@pytest.fixture
def nodes():
    with ExitStack() as stack:
        try:
            names = stack.enter_context(two_namespaces())
        except (OSError, subprocess.CalledProcessError) as error:
            pytest.skip(f"making network namespaces takes root and iproute2: {error}")
        yield names


@pytest.mark.sweep
def test_a_cp_group_across_two_nodes_matches_one_process(nodes):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with launched(nodes, ["examples/small_gpt.py"], **options) as launchers:
        printed = [launcher.communicate(timeout=240)[0] for launcher in launchers]
    assert [launcher.returncode for launcher in launchers] == [0, 0], "\n".join(printed)
    (difference,) = re.findall(r"difference from one process.*: (\S+)", printed[0])
    assert float(difference) <= 1e-4
    assert all(int(ip("netns", "exec", name, "cat", str(SENT_BYTES))) > 100_000 for name in nodes)
