"""The device picks its kernels. A stand-in clock says how long each candidate takes."""

import os
import sys
import warnings
from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import planner
import runtime
from runtime import kernels as registry
from runtime.attn.selection import Selection, ranking, timing, trials
from runtime.attn.selection.verdicts import Verdict
from runtime.kernels.base import Traits
from runtime.kernels.cpu.kernel import CpuKernel
from runtime.kernels.libraries import flash
from runtime.kernels.libraries.cudnn import Cudnn
from runtime.kernels.triton.config import Config, Configs
from tests.support import rates
from tests.support.determinism import deterministic
from tests.support.oracle import dense_attention, dense_mask
from tests.support.pool import forking
from tests.support.vendors.libraries import flash3_modules


class Candidate(CpuKernel):
    """The CPU's kernel under another name. Each call moves the clock on by `seconds`."""

    def __init__(self, name, seconds, flaw=None):
        self.name, self.seconds, self.flaw, self.clock = name, seconds, flaw, None

    def forward(self, call, tiles, result):
        self.clock.now += self.seconds
        if isinstance(self.flaw, BaseException):
            raise self.flaw
        super().forward(call, tiles, result)
        if self.flaw == "wrong":
            result.out[()].mul_(1.1)

    def backward(self, *arguments):
        self.clock.now += self.seconds
        return super().backward(*arguments)


@contextmanager
def device_with(folder, *candidates):
    """Yield how often each candidate is timed."""
    clock, timed = SimpleNamespace(now=0.0), Counter()
    for candidate in candidates:
        candidate.clock = clock

    def measure(kernels, traits):
        timed[kernels.vendors[0].name] += 1
        return rates.MEASURE(kernels, traits)

    with ExitStack() as stack:
        for change in (
            patch.dict(os.environ, SEQPLAN_CACHE=str(folder)),
            patch.dict(registry._FUSED, cpu=candidates),
            patch.object(registry, "has_passed_hardware_tests", lambda kernel, traits: False),
            patch.multiple(timing, clock=lambda: clock.now, measure=measure),
            patch.object(trials, "time", SimpleNamespace(monotonic=lambda: clock.now)),
        ):
            stack.enter_context(change)
        yield timed


def three():
    return Candidate("slow", 3e-3), Candidate("fast", 1e-3), Candidate("fair", 2e-3)


def first_call(head_dim=8, cp=1):
    """The kernels of a new plan, with their reasons."""
    plan = planner.compile({"topology": {"cp": cp}, "sequences": {"text": {"length": 20}}, "attention": {"layer": {}}})
    q, k, v = torch.randn(3, 1, 2, 20, head_dim, generator=torch.Generator().manual_seed(0))
    out = runtime.gather(plan, runtime.attention(plan, *(runtime.shard(plan, t, 2) for t in (q, k, v))), 2)
    torch.testing.assert_close(out, dense_attention(q, k, v, dense_mask(((20,),), 20)).float())
    return runtime.kernels_used(plan)["layer"]


def test_the_fastest_wins_and_the_reason_has_the_rates(tmp_path):
    before = torch.get_rng_state()
    with device_with(tmp_path, *three()):
        ((name, why),) = first_call().items()
    ours, rival = map(float, why.partition("(")[2].partition(")")[0].split(" TFLOP/s; fair "))
    assert (name, ours / rival) == ("fast", pytest.approx(2, rel=0.01))
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.parametrize(("flaw", "reason"), [("wrong", "output differs"), (RuntimeError("ptxas died"), "ptxas died")])
def test_a_faulty_candidate_never_wins(tmp_path, flaw, reason):
    for _ in ("cold", "warm"):
        with device_with(tmp_path, Candidate("faulty", 1e-6, flaw), *three()), pytest.warns(match=reason):
            assert list(first_call()) == ["fast"]


def test_a_kept_winner_that_has_gone_wrong_is_caught(tmp_path):
    with device_with(tmp_path, *(candidates := three())):
        first_call()
        candidates[1].flaw = "wrong"
        with pytest.warns(match="The fast kernel is not used"):
            assert list(first_call()) == ["fair"]


def test_a_warm_start_times_nothing_unless_the_layer_differs(tmp_path):
    with device_with(tmp_path, *three()) as timed:
        assert first_call() == first_call()
        assert set(timed.values()) == {1}
        first_call(head_dim=16)
        assert set(timed.values()) == {2}


@pytest.mark.parametrize(
    "damage",
    [
        b"",
        b'{"candidate": "fa',
        b"\xff\xfe\0",
        b"[]",
        b'{"candidate": "fast"}',
        b'{"candidate": "fast", "forward": [1]}',
    ],
)
def test_a_damaged_cache_costs_only_time(tmp_path, damage):
    with device_with(tmp_path, *three()) as timed:
        first_call()
        for file in tmp_path.rglob("*.json"):
            file.write_bytes(damage)
        assert list(first_call()) == list(first_call()) == ["fast"]
    assert set(timed.values()) == {2}


def test_so_does_one_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    with device_with(tmp_path / "file", *three()) as timed:
        assert list(first_call()) == list(first_call()) == ["fast"]
    assert set(timed.values()) == {2}


def on_two_ranks(folder):
    with device_with(folder, *three()) as timed:
        dist.barrier()
        return first_call(cp=2), timed


def test_two_ranks_share_the_trials_and_agree(ranks, tmp_path):
    (ours, timed), (theirs, also_timed) = ranks(2).run(on_two_ranks, tmp_path)
    assert (list(ours), ours) == (["fast"], theirs)
    assert timed + also_timed == {"slow": 1, "fast": 1, "fair": 1}


def start_with_a_killer(folder):
    killer = Candidate("killer", 1e-6)
    killer.forward = lambda *arguments: os._exit(11)
    with device_with(folder, killer, *three()):
        first_call()


def test_a_candidate_that_killed_the_process_is_not_tried_again(tmp_path):
    for status in (11, 0):
        process = forking().Process(target=start_with_a_killer, args=(tmp_path,), daemon=True)
        process.start()
        process.join(timeout=100)
        assert process.exitcode == status


@pytest.mark.parametrize("accident", [KeyboardInterrupt(), torch.OutOfMemoryError()])
def test_an_accident_is_not_held_against_a_candidate(tmp_path, accident):
    with device_with(tmp_path, *(candidates := three())):
        candidates[1].flaw = accident
        with pytest.raises(type(accident)):
            first_call()
        candidates[1].flaw = None
        assert list(first_call()) == ["fast"]


def test_deterministic_mode_takes_a_fixed_choice(tmp_path):
    with device_with(tmp_path, *three()) as timed, deterministic():
        assert (list(first_call()), timed) == (["slow"], {})


def traits_of(head_dim=8):
    return Traits.plain(torch.device("cpu"), torch.float32, head_dim)


def test_no_trial_starts_after_the_time_is_up_except_when_asked_for(tmp_path):
    candidates = Candidate("takes long", 2.0), Candidate("late", 1e-3)
    with device_with(tmp_path, *candidates), torch.no_grad():
        assert trials.Trials(traits_of()).verdicts(candidates)[candidates[1]].fault == trials.OUT_OF_TIME
        assert Selection(traits_of(), afresh=True).choose().vendors == candidates[::-1]


def test_each_size_of_tile_goes_to_what_is_fastest_on_it():
    wide, narrow = (Configs(*[Config(block, 32, 4, 2)] * 3) for block in (128, 64))
    cudnn, flash2 = Cudnn(), flash.Flash2()
    measured = {wide: (450, 400, 100), narrow: (400, 350, 200), cudnn: (700, 100, 10), flash2: (600, 600, 100)}
    verdicts = {each: Verdict(candidate="", forward=rate, backward=rate) for each, rate in measured.items()}
    expected = [(8192, (cudnn, flash2), wide), (1024, (flash2,), wide), (512, (flash2,), narrow), (1, (), narrow)]
    assert list(ranking.routes(verdicts, "forward")) == expected


@pytest.fixture
def hopper(tmp_path):
    with (
        patch("torch.cuda.get_device_capability", lambda device: (9, 0)),
        patch.dict(os.environ, KERNELS_CACHE=str(tmp_path)),
        patch.dict(sys.modules),
        patch.object(sys, "path", [str(tmp_path), *sys.path]),
    ):
        yield


@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("source", ["raise ImportError('undefined symbol')", "raise OSError('libcudart.so.12')", ""])
def test_a_broken_flash_attention_counts_as_none(tmp_path, source):
    (tmp_path / "flash_attn_interface.py").write_text(source)
    (tmp_path / "flash_attn").mkdir()
    (tmp_path / "flash_attn" / "__init__.py").write_text(source)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert flash.Flash3.find(traits_of(128)) is flash.Flash4.find(traits_of(128)) is None


@pytest.mark.usefixtures("hopper")
def test_flash_attention_3_is_found_where_the_kernels_package_keeps_it(tmp_path):
    (snapshot := tmp_path / "kernels--kernels-community--flash-attn3" / "snapshots" / "abc").mkdir(parents=True)
    module = sys.modules["hub.flash_attn_interface"] = flash3_modules()["flash_attn_interface"]
    sys.modules["kernels"] = SimpleNamespace(get_local_kernel={snapshot: SimpleNamespace(__name__="hub")}.__getitem__)
    assert flash.Flash3.find(traits_of(128)) == flash.Flash3(module)
