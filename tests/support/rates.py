"""Nominal rates in place of timings, so that a test knows which kernel it gets."""

import os

from runtime.attn.selection import timing

MEASURE = timing.measure
# On large, ragged long and ragged short tiles. Kernels that are not listed tie, and so keep their order.
_OTHERS = (400, 400, 400)
NOMINAL = {
    "cuda-cudnn": (600, 390, 100),
    "cuda-flash2": (300, 300, 300),
    **dict.fromkeys(("cuda-flash3", "cuda-flash4", "cuda-cudnn-varlen"), (600, 500, 300)),
}


def use_nominal_rates():
    """For the whole process. Nothing can be kept under the null device, so no test sees another's verdicts."""
    os.environ.setdefault("SEQPLAN_CACHE", os.devnull)
    timing.measure = _nominal


def _nominal(kernels, traits):
    libraries = kernels.forward[0].libraries if kernels.triton else ()
    rates = NOMINAL[libraries[0].name] if libraries else _OTHERS
    return timing.Rates(rates, rates)
