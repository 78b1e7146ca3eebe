"""`runtime check` without a spec makes every kind of call, and tells one fault from the rest."""

import re
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

from runtime.comm.transport import Group
from runtime.kernels.device import npu
from runtime.tools.checking import survey
from tests.support.launch import torchrun
from tests.support.vendors import standing_in

CPU = torch.device("cpu")


def surveyed(modes=None, dtypes=(torch.float16,)):
    chosen = {name: mode for name, mode in survey.KERNEL_MODES.items() if modes is None or name in modes}
    with patch.multiple(survey, KERNEL_MODES=chosen, _DTYPES=dtypes):
        return {finding.subject: finding for finding in survey.survey(dist.get_world_size(), CPU, 40)}


def failures(findings):
    return {subject: finding.text for subject, finding in findings.items() if not finding.ok}


def on_the_npus_stand_ins():
    with standing_in("npu", float64=False) as calls:
        failed = failures(surveyed())
        with torch.profiler.profile() as profile:
            surveyed(["general mask, merged"])
    return failed, set(calls), {event.name for event in profile.events()}


@pytest.mark.npu
@pytest.mark.sweep
def test_every_op_layout_and_sparse_mode_of_the_npu_is_tried(ranks):
    ((failed, calls, ops),) = ranks(1).run(on_the_npus_stand_ins)
    assert failed == {}
    modes = [(layout, mode) for layout in ("BSND", "TND") for mode in (0, 3, 4)] + [("BSND", 1)]
    wanted = {(op, *mode) for op in ("npu_fusion_attention", "npu_fusion_attention_grad") for mode in modes}
    wanted |= {("npu_fusion_attention_v2", "BSND", 1), ("npu_fusion_attention_grad_v2", "BSND", 1)}
    assert wanted <= calls
    assert "npu::npu_attention_update" in ops


def with_faults_on_one_rank():
    keywords, broadcast = npu._keywords, Group.broadcast

    def faulty(operands):
        given = keywords(operands)
        if "pse" in given:
            raise RuntimeError("call aclnnFlashAttentionScoreV2 failed,\n  detail: EZ1001")
        return given | ({"pre_tockens": given["pre_tockens"] + 1} if "pre_tockens" in given else {})

    with standing_in("npu", float64=False), ExitStack() as stack:
        if dist.get_rank() == 1:
            stack.enter_context(patch.object(npu, "_keywords", faulty))
            stack.enter_context(patch.object(Group, "broadcast", lambda *given: broadcast(*given) + 1))
        findings = surveyed(["full", "window", "bias", "dropout"])
    return failures(findings), list(findings)


def test_faults_of_one_rank_are_named_on_all_and_the_rest_still_runs(ranks):
    (failed, subjects), *others = ranks(4).run(with_faults_on_one_rank)
    assert others == [(failed, subjects)] * 3
    assert list(failed) == ["kernel: window", "kernel: bias", "transfer: broadcast"]
    assert re.fullmatch(r"on rank 1: float16 \de-0[12] in \w+ \(npu\)", failed["kernel: window"])
    assert failed["kernel: bias"].endswith("RuntimeError: call aclnnFlashAttentionScoreV2 failed, detail: EZ1001")
    assert len([subject for subject in subjects if subject.startswith("strategy: ")]) == 6


def with_a_stuck_seed():
    with patch("torch.randint", lambda *args, **options: torch.tensor(7)):
        return failures(surveyed(["dropout"]))


def test_dropout_that_repeats_itself_is_a_fault(ranks):
    assert "two calls dropped the same weights" in ranks(1).run(with_a_stuck_seed)[0]["kernel: dropout"]


@pytest.mark.sweep
def test_the_command_prints_one_report_with_the_versions():
    lines = torchrun("-m", "runtime", "check").splitlines()
    assert lines[0].startswith("Versions: seqplan")
    assert f"torch {torch.__version__}" in lines[0]
    assert lines[2].startswith("Ranks:    2, over cpu:gloo")
    assert lines[4].startswith("TFLOP/s forward / backward")
    assert lines[6].endswith("  cpu")
    assert {line.split()[1] for line in lines[8:-2]} == {"kernel:", "transfer:", "strategy:"}
    assert lines[-1] == f"{len(lines) - 10} of {len(lines) - 10} lines are ok."
