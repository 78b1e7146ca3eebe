"""Search dp, cp, tp, ep, the weights' sharding and the `memory` keys for the fastest jobs that fit.

Planning attention for a mesh takes up to a second. So each mesh is first priced with ideal attention, which can only
flatter it, and the meshes are then planned in that order until no other can be among the best.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from math import gcd
from typing import Any, NamedTuple

from planner.auto.choice import Choice
from planner.auto.options import Option, layer_types_of
from planner.compiled import Compiled
from planner.errors import KeyPath, SpecError, TooLargeError
from planner.job.architecture import Architecture
from planner.job.attention import MOST_WALKED_RANKS, AttentionCost
from planner.job.estimate import USABLE, Job
from planner.job.limits import can_cut_weights, can_tile, can_use_tp, ep_sizes, learned_positions
from planner.job.workload import Share
from planner.spec import values
from planner.spec.load import located
from planner.spec.resolve import divisors, heads_of, resolve
from planner.spec.schema import Spec
from planner.spec.yaml_reader import Origin

Keys = Mapping[KeyPath, Any]
"""Values for some keys of a spec."""

MOST_DEVICES = 1 << 15
_CP, _DP, _TP, _WEIGHTS = (("topology", key) for key in ("cp", "dp", "tp", "weights"))
_CHECKPOINT, _OFFLOAD, _TILES, _ROUNDS = (("memory", k) for k in ("checkpoint", "offload", "mlp_tiles", "head_rounds"))
_KEEP, _EP = ("topology", "keep_attention"), ("topology", "ep")
_TUNING_KEYS = ("ulysses", "inner_ring", "buffer_tokens", "memory_limit")
_ATTENTION_KEYS = ("strategy", "layout", *_TUNING_KEYS)
# A simpler job wins unless another is faster by more than this.
_TIE = 1.005
# Within this share of the fastest, which is less than the prediction's error, the job with more headroom wins.
_ERROR = 1.02
# Below this share of the memory, more headroom is of no use.
_ROOMY = 0.75
# Once a job fits, no more meshes than this are planned in all.
_MOST_PLANNED = 10


def _savings(keep: bool | None, offload: bool = False, tiles: int = 1, rounds: int = 1) -> Keys:
    """keep: None for no checkpoints."""
    checkpoint = "none" if keep is None else "layers"
    return {_CHECKPOINT: checkpoint, _KEEP: bool(keep), _OFFLOAD: offload, _TILES: tiles, _ROUNDS: rounds}


# From the simplest to the leanest. Rounds of heads need attention planned again, so they are the last resort.
_USUAL = [
    _savings(None),
    _savings(None, tiles=4),
    *(_savings(keep, offload, tiles) for keep in (True, False) for offload in (False, True) for tiles in (1, 4, 16)),
]
_LAST_RESORT = [_savings(False, offload, 16, rounds) for rounds in (2, 4, 8) for offload in (False, True)]
LEANEST = _LAST_RESORT[-2:]


class Mesh(NamedTuple):
    dp: int
    cp: int
    tp: int


class Found(NamedTuple):
    """keys: what the search has set. bound: the plan that the job was priced on."""

    keys: Keys
    job: Job
    bound: Compiled


def with_keys(spec: Spec, keys: Keys) -> Spec:
    def put(section: Any, path: KeyPath, value: Any) -> Any:
        if isinstance(section, dict):
            return section | {path[0]: put(section[path[0]], path[1:], value)}
        inner = put(getattr(section, str(path[0])), path[1:], value) if path[1:] else value
        return section.model_copy(update={path[0]: inner})

    for path, value in keys.items():
        spec = put(spec, path, value)
    return spec


@dataclass(frozen=True)
class Fitter:
    """spec: the user's. fixed: its keys that the search leaves alone. batch: the rows of a step on all replicas."""

    spec: Spec
    origin: Origin
    architecture: Architecture
    fixed: Collection[KeyPath]
    batch: int | None = None

    def best(self, devices: int, length: int, count: int) -> list[Found]:
        """At most one job for each mesh, with the most tokens a second first, unless one as fast has more room."""
        ideal = _Ideal(self, length)
        hopes = {mesh: max(map(_speed, ideal.fitting(mesh)), default=0) for mesh in self.meshes(devices, length)}
        found: list[Found] = []
        for planned, mesh in enumerate(sorted(filter(hopes.get, hopes), key=lambda mesh: -hopes[mesh])):
            is_hopeless = len(found) >= count and hopes[mesh] < min(
                _speed(found[count - 1].job), _speed(found[0].job) / _ERROR
            )
            if found and (is_hopeless or planned >= _MOST_PLANNED):
                break
            found += filter(None, [self._best_on(mesh, length)])
            found.sort(key=lambda each: -_speed(each.job))
        level = [each for each in found if _speed(each.job) * _ERROR >= _speed(found[0].job)]
        first = sorted(level, key=lambda each: _tightness(each.job))[:1]
        return [*first, *(each for each in found if each is not first[0])][:count]

    def longest(self, devices: int, count: int) -> list[Found]:
        """The best jobs at the longest length that fits, to three digits."""
        meshes = self.meshes(devices, values.MAX_TOKENS)
        fewest = min((mesh.dp for mesh in meshes), default=1)
        ideal = _Ideal(self, 1 << 20)
        hopes = {mesh: max(map(_longest, ideal.leanest(mesh))) for mesh in meshes if mesh.dp == fewest}
        length = 0
        for mesh in sorted(hopes, key=lambda mesh: -hopes[mesh]):
            if hopes[mesh] > length:
                lean = self._on(mesh, hopes[mesh], self.settings(LEANEST))
                length = max(length, *(_longest(each.job) for each in lean), 0)
        length = min(length, learned_positions(self.spec) or length)
        # Attention's memory is not quite in proportion to the length.
        for _ in range(4):
            if length and (found := self.best(devices, length, count)):
                return found
            length = _rounded(0.97 * length)
        return []

    def leanest(self, devices: int, length: int) -> Job:
        """The job that comes nearest to fitting."""
        ideal = _Ideal(self, length)
        jobs = [(job, mesh) for mesh in self.meshes(devices, length) for job in ideal.leanest(mesh)]
        job, mesh = min(jobs, key=lambda each: _fill(each[0]))
        if _fill(job) > (1.5 if mesh.cp <= MOST_WALKED_RANKS else 1) * USABLE:
            return job
        return min((each.job for each in self._on(mesh, length, self.settings(LEANEST))), key=_fill, default=job)

    def on_more_devices(self, devices: int, length: int) -> Job | None:
        """The best job on twice the devices, or four times, and so on. If none fits, the leanest on the most."""
        most = devices
        while (devices := 2 * devices) <= MOST_DEVICES and self.meshes(devices, length):
            if found := self.best(devices, length, 1):
                return found[0].job
            most = devices
        return self.leanest(most, length)

    def meshes(self, devices: int, length: int) -> list[Mesh]:
        topology, found = self.spec.topology, []
        for tp in [topology.tp] if _TP in self.fixed else self._tp_sizes():
            for cp in divisors(devices // tp) if devices % tp == 0 else ():
                mesh = Mesh(devices // tp // cp, cp, tp)
                stated = ((_CP, mesh.cp, topology.cp), (_DP, mesh.dp, topology.dp))
                agrees = all(size == typed for key, size, typed in stated if key in self.fixed)
                divides = self.batch is None or self.batch % (mesh.dp * (self.spec.batch or 1)) == 0
                if agrees and divides and cp <= min(values.MAX_RANKS, length) and self._is_valid(mesh):
                    found.append(mesh)
        return found

    def settings(self, savings: Iterable[Keys]) -> list[Keys]:
        """Each with either kind of weights, and without the keys that are fixed."""
        kinds = ("replicated", "sharded") if can_cut_weights(self.spec) else ("replicated",)
        untiled: Keys = {} if can_tile(self.architecture) else {_TILES: 1}
        every = ({_WEIGHTS: weights, **each, **untiled} for each in savings for weights in kinds)
        free = {tuple((key, value) for key, value in each.items() if key not in self.fixed): None for each in every}
        specs = ((dict(keys), with_keys(self.spec, dict(keys))) for keys in free)
        valid = [
            keys
            for keys, spec in specs
            if spec.memory.checkpoint == "layers" or not (spec.memory.offload or spec.topology.keep_attention)
        ]
        without = [{key: value for key, value in keys if key not in (_OFFLOAD, _KEEP)} for keys in free]
        return list(valid or without)

    def with_ep(self, settings: list[Keys], mesh: Mesh) -> list[Keys]:
        """Each with every ep that the mesh can take."""
        sizes = [1] if _EP in self.fixed or mesh.tp > 1 else ep_sizes(self.spec, self.architecture, mesh.dp * mesh.cp)
        return [{**keys, _EP: ep} if ep > 1 else keys for keys in settings for ep in sizes]

    def mesh_keys(self, mesh: Mesh, length: int) -> dict[KeyPath, Any]:
        keys: dict[KeyPath, Any] = {_CP: mesh.cp, _DP: mesh.dp, _TP: mesh.tp}
        if self.batch is not None:
            keys["training", "micro_batches"] = self.batch // (mesh.dp * (self.spec.batch or 1))
        return keys | {("sequences", self.architecture.decoder.sequence, "length"): length}

    def _tp_sizes(self) -> list[int]:
        """Within a node, and only where `runtime.apply` can cut the model."""
        if not can_use_tp(self.spec, self.architecture):
            return [1]
        kv_heads = [sizes.kv_heads for layer in self.spec.attention.values() if (sizes := heads_of(layer, 1))]
        return [tp for tp in (1, 2, 4, 8) if all(size % tp == 0 for size in kv_heads)]

    def _is_valid(self, mesh: Mesh) -> bool:
        """A typed degree, for one, must divide cp."""
        try:
            with located(self.origin):
                resolve(with_keys(self.spec, {_CP: mesh.cp, _DP: mesh.dp, _TP: mesh.tp}))
        except SpecError:
            return False
        return True

    def _best_on(self, mesh: Mesh, length: int) -> Found | None:
        found = filter(None, (self._best_with(bound, pins) for bound, pins in self._plans(mesh, length)))
        if mesh.cp <= MOST_WALKED_RANKS:
            return next(found, None)
        return min(found, key=lambda each: each.job.seconds, default=None)

    def _best_with(self, bound: Compiled, pins: Keys) -> Found | None:
        for savings in (_USUAL, *(_LAST_RESORT[index : index + 2] for index in (0, 2, 4))):
            if fitting := [each for each in self._priced(bound, pins, self.settings(savings)) if each.job.fits]:
                fastest = min(each.job.seconds for each in fitting)
                level = [each for each in fitting if each.job.seconds <= _ERROR * fastest]
                roomiest = min(_tightness(each.job) for each in level)
                level = [each for each in level if _tightness(each.job) == roomiest]
                fastest = min(each.job.seconds for each in level)
                return next(each for each in level if each.job.seconds <= _TIE * fastest)
        return None

    def _on(self, mesh: Mesh, length: int, settings: list[Keys]) -> list[Found]:
        return [each for bound, pins in self._plans(mesh, length) for each in self._priced(bound, pins, settings)]

    def _priced(self, bound: Compiled, pins: Keys, settings: list[Keys]) -> list[Found]:
        """Empty for a mesh that is too large to plan."""
        topology = bound.spec.topology
        settings = self.with_ep(settings, Mesh(topology.dp or 1, topology.cp, topology.tp))
        with suppress(TooLargeError):
            jobs = [Job.of(bound, with_keys(bound.spec, keys), self.architecture) for keys in settings]
            return [Found({**pins, **keys}, job, bound) for keys, job in zip(settings, jobs, strict=True)]
        return []

    def _plans(self, mesh: Mesh, length: int) -> Iterator[tuple[Compiled, Keys]]:
        """What `auto` chooses, and then its leanest option with another all-to-all degree, whose buffers differ.

        On a large mesh `auto` would take seconds, so a few usual options stand in for its search.
        """
        keys, sequence = self.mesh_keys(mesh, length), self.architecture.decoder.sequence
        spec = with_keys(self.spec, keys)
        if mesh.cp > MOST_WALKED_RANKS and not any(path[-1] in _ATTENTION_KEYS for path in self.fixed):
            options = _usual_options(resolve(spec), sequence)
        else:
            bound = Compiled.of(spec, self.origin)
            yield bound, keys
            options = _with_another_degree(bound.choices[sequence]) if sequence in bound.choices else []
        for option in options:
            pins = {**keys, ("sequences", sequence, "layout"): option.layout}
            pins["sequences", sequence, "ulysses"] = option.degree
            for name, strategy in zip(layer_types_of(resolve(spec), sequence), option.strategies, strict=True):
                pins["attention", name, "strategy"] = strategy
            yield Compiled.of(with_keys(self.spec, pins), self.origin), pins


def _usual_options(spec: Spec, sequence: str) -> list[Option]:
    """A ring around all-to-alls over nothing, the KV heads, or all heads. Packs and windows fetch directly."""
    layers, packed = layer_types_of(spec, sequence).values(), spec.sequences[sequence].documents is not None
    sizes = [own for layer in layers if (own := heads_of(layer, spec.topology.tp))]
    degrees = (
        gcd(spec.topology.cp, *counts) for counts in ([1], [s.kv_heads for s in sizes], [s.heads for s in sizes])
    )
    options = []
    for degree in dict.fromkeys(degrees):
        ring = "hybrid" if degree > 1 else "ring"
        strategies = tuple("direct" if packed or layer.window or layer.chunk else ring for layer in layers)
        options.append(Option("balanced" if packed else "zigzag", degree, strategies))
    return options


def _with_another_degree(choice: Choice) -> list[Option]:
    def degree(option: Option) -> int:
        return values.MAX_RANKS if "ulysses" in option.strategies else option.degree

    others = [each for each in choice.alternatives if degree(each.option) != degree(choice.option) and each.work < 1.1]
    return [each.option for each in sorted(others, key=lambda each: (degree(each.option), each.memory))[:1]]


class _Ideal:
    """Jobs whose attention is one device's, divided evenly, with no transfer and no buffer."""

    def __init__(self, fitter: Fitter, length: int) -> None:
        self._fitter, self._length = fitter, length
        free: dict[KeyPath, Any] = {("topology", key): None for key in _TUNING_KEYS}
        free |= {("sequences", name, key): None for name in fitter.spec.sequences for key in ("cp", "ulysses")}
        spec = with_keys(fitter.spec, {**fitter.mesh_keys(Mesh(1, 1, 1), length), **free, _ROUNDS: 1, _EP: None})
        self._alone = Job.of(Compiled.of(spec, fitter.origin), architecture=fitter.architecture)
        self._usual, self._lean = fitter.settings(_USUAL), fitter.settings(LEANEST)
        self.leanest = cache(lambda mesh: self._jobs(mesh, self._lean))

    def fitting(self, mesh: Mesh) -> list[Job]:
        lean = [job for job in self.leanest(mesh) if job.fits]
        sizes = {job.work.spec.topology.ep for job in lean}
        usual = (job for job in self._jobs(mesh, self._usual) if job.work.spec.topology.ep in sizes)
        return lean and [*lean, *(job for job in usual if job.fits)]

    def _jobs(self, mesh: Mesh, settings: list[Keys]) -> list[Job]:
        work = self._alone.work
        spec = with_keys(work.spec, self._fitter.mesh_keys(mesh, self._length))
        shares = {name: Share(share.tokens / mesh.cp, share.total) for name, share in work.shares.items()}
        jobs, given = [], self._fitter.spec
        for keys in self._fitter.with_ep(settings, mesh):
            own = with_keys(spec, {_ROUNDS: given.memory.head_rounds, _EP: given.topology.ep, **keys})
            costs = {name: _divided(cost, mesh.cp * mesh.tp, own) for name, cost in work.attention.items()}
            jobs.append(Job(replace(work, spec=own, shares=shares, attention=costs)))
        return jobs


def _divided(cost: AttentionCost, ranks: int, spec: Spec) -> AttentionCost:
    """Backward holds at least a gradient for each saved tensor, and in rounds for some of them."""
    times = {"forward": cost.forward / ranks, "backward": cost.backward / ranks, "replay": 0.0}
    peak = cost.saved * (2 if spec.memory.head_rounds == 1 else 1.5) / ranks
    return replace(cost, saved=cost.saved / ranks, kept=cost.kept / ranks, peak=peak, **times)  # type: ignore[arg-type]


def _speed(job: Job) -> float:
    return job.tokens_per_second


def _fill(job: Job) -> float:
    """The fuller of the device and the host."""
    return max(job.peak.total / (job.device_bytes or 1), job.host_bytes / (job.host_capacity or float("inf")))


def _tightness(job: Job) -> int:
    """In twentieths of the memory."""
    return round(20 * max(_fill(job), _ROOMY))


def _longest(job: Job) -> int:
    """The longest length at which this job would fit, if all that its decoder holds grew in proportion."""
    work, sequence = job.work, job.work.architecture.decoder.sequence
    share, length = work.shares[sequence], work.spec.sequences[sequence].length or 1
    own = layer_types_of(work.spec, sequence)

    def fits(tokens: float) -> bool:
        scale = tokens / length
        costs = {
            name: replace(cost, saved=cost.saved * scale, kept=cost.kept * scale, peak=cost.peak * scale)
            for name, cost in work.attention.items()
            if name in own
        }
        shares = {**work.shares, sequence: Share(share.tokens * scale, share.total * scale)}
        return bool(Job(replace(work, shares=shares, attention={**work.attention, **costs})).fits)

    low, high = float(work.spec.topology.cp), float(values.MAX_TOKENS)
    if fits(high) or not fits(low):
        return values.MAX_TOKENS * fits(high)
    while high > 1.001 * low:
        middle = (low * high) ** 0.5
        low, high = (middle, high) if fits(middle) else (low, middle)
    return _rounded(low)


def _rounded(length: float) -> int:
    """Down to its 8 highest bits."""
    unit = 1 << max(int(length).bit_length() - 8, 0)
    return int(length) // unit * unit
