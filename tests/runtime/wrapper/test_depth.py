"""A newcomer can follow a call from the model to its kernel."""

import traceback
from pathlib import Path
from unittest.mock import patch

import runtime
from runtime.kernels.cpu.kernel import CpuKernel
from tests.support.families import plan_of
from tests.support.models import tiny, token_ids


def frames_above_the_first_kernel():
    model, ids, stacks = runtime.apply(plan_of(), tiny()), token_ids(1, 30), []

    def forward(*arguments, original=CpuKernel.forward):
        stacks.append(traceback.extract_stack())
        original(*arguments)

    model(input_ids=ids, labels=ids)
    with patch.object(CpuKernel, "forward", forward):
        model(input_ids=ids, labels=ids)
    return [frame.name for frame in stacks[0] if Path(runtime.__file__).parent in Path(frame.filename).parents]


def test_a_llama_reaches_its_first_kernel_within_40_frames(ranks):
    for names in ranks(2).run(frames_above_the_first_kernel):
        assert "attention" in names
        assert len(names) <= 40, names
