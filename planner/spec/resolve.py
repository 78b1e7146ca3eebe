"""Fill in the defaults that depend on other keys, and find the keys that contradict each other."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import gcd

from planner.errors import KeyPath, Problem, ProblemsError, either, suggest
from planner.spec.hardware import Hardware, read_preset
from planner.spec.local_inputs import batch_of, between_the_moves, local_problems, moves_tokens
from planner.spec.schema import Attention, Sequence, Spec, Topology

DEFAULT_SEQUENCE = "text"
_HARDWARE_OF_KERNEL = {"cpu": "cpu", "npu": "ascend-910b"}
_CONVOLUTION = ("conv_width", "conv_channels")
_INDEXER = ("index_heads", "index_dim")
# For each kind of mixer, the keys that it needs. Each further set is optional, and needs those before it.
_MIXER_KEYS: dict[str, tuple[tuple[str, ...], ...]] = {
    "convolution": (_CONVOLUTION,),
    "delta_rule": (("heads", "key_dim", "value_dim"), _CONVOLUTION),
    "mamba2": (("heads", "key_dim", "value_dim"), _CONVOLUTION),
    "mamba": (("heads", "key_dim"), _CONVOLUTION),
    "sparse_attention": (("heads", "top_k", "latent_dim", "rope_dim"), _INDEXER),
    "compressed_attention": (("heads", "key_dim", "window"), ("compress_rate", "compress_width"), ("top_k", *_INDEXER)),
}


@dataclass(frozen=True, slots=True)
class Heads:
    """The sizes of a layer type on one tensor-parallel rank. latent_dim: 0 where the keys and values travel."""

    heads: int
    kv_heads: int
    head_dim: int
    value_dim: int
    latent_dim: int = 0
    rope_dim: int = 0

    def width(self, tensor: str) -> int:
        """The last dim of a tensor that a step names."""
        if tensor.endswith("lse"):
            return 1
        if tensor.endswith(("latent", "rope")):
            return self.latent_dim if tensor.endswith("latent") else self.rope_dim
        return self.head_dim if tensor in ("q", "k", "dq", "dk") else self.value_dim

    def in_rounds(self, rounds: int) -> list["Heads"]:
        """Up to `rounds` groups of consecutive heads. Beyond one KV head a round, several rounds read the same one."""
        group = self.heads // self.kv_heads
        if rounds <= self.kv_heads:
            return [replace(self, heads=size * group, kv_heads=size) for size in _even(self.kv_heads, rounds)]
        sizes = _even(group, min(rounds // self.kv_heads, group))
        return [replace(self, heads=size, kv_heads=1) for size in sizes] * self.kv_heads


def _even(total: int, parts: int) -> list[int]:
    return [total // parts + (part < total % parts) for part in range(parts)]


def heads_of(layer: Attention, tp: int) -> Heads | None:
    """None while the shapes are left for a model to fill in."""
    if layer.heads is None or layer.head_dim is None:
        return None
    kv_heads = layer.kv_heads or layer.heads
    dims = (layer.head_dim, layer.value_dim or layer.head_dim, layer.latent_dim or 0, layer.rope_dim or 0)
    return Heads(layer.heads // tp, kv_heads // tp, *dims)


def cp_of(spec: Spec, sequence: str | None) -> int:
    """The ranks that share one document of a sequence."""
    return spec.sequences[str(sequence)].cp or spec.topology.cp


def hardware_of(topology: Topology) -> Hardware:
    """What the spec names, or else what its kernel suggests."""
    hardware = topology.hardware or _HARDWARE_OF_KERNEL.get(topology.kernel, "h100")
    return read_preset(hardware) if isinstance(hardware, str) else hardware


def nodes_of(topology: Topology) -> list[int]:
    """The node of each rank of the first CP group."""
    ranks_per_node = topology.ranks_per_node or hardware_of(topology).ranks_per_node
    return [rank * topology.tp // ranks_per_node for rank in range(topology.cp)]


def cp_ranks_in_a_node(topology: Topology) -> int | None:
    """The size of the runs of consecutive CP ranks that share a node in every replica, or None where unknown."""
    if topology.ranks_per_node is None:
        return None
    if topology.ranks_per_node % topology.tp:
        return 1
    return gcd(topology.ranks_per_node // topology.tp, topology.cp)


def resolve(spec: Spec) -> Spec:
    """Name the sequences and mask of each layer type. Shapes that are absent stay absent."""
    sequences = spec.sequences or {DEFAULT_SEQUENCE: Sequence()}
    only = next(iter(sequences)) if len(sequences) == 1 else None
    attention = {}
    for name, layer in spec.attention.items():
        sequence = layer.sequence or only
        kv_sequence = layer.kv_sequence or sequence
        mask = layer.mask or ("causal" if kv_sequence == sequence and not _looks_ahead(layer) else "full")
        attention[name] = layer.model_copy(update={"sequence": sequence, "kv_sequence": kv_sequence, "mask": mask})
    mixers = {name: m.model_copy(update={"sequence": m.sequence or only}) for name, m in spec.mixers.items()}
    resolved = spec.model_copy(update={"sequences": sequences, "attention": attention, "mixers": mixers})
    problems = [*_topology_problems(resolved), *_strategy_key_problems(resolved), *_memory_problems(resolved)]
    for name in sequences:
        problems += _sequence_problems(resolved, name)
    for name in attention:
        problems += _attention_problems(resolved, name)
    for name in mixers:
        problems += _mixer_problems(resolved, name)
    problems += _tensor_problems(resolved, named=bool(spec.sequences))
    problems += local_problems(resolved) if spec.inputs == "local" else ()
    if problems:
        raise ProblemsError(*problems)
    return between_the_moves(resolved) if moves_tokens(spec) else resolved


def _looks_ahead(layer: Attention) -> bool:
    return isinstance(layer.window, tuple) and layer.window[1] != 0


def divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]


def _degree_problems(at: KeyPath, degree: int | None, cp: int, key: str = "topology.cp") -> Iterator[Problem]:
    if degree is not None and cp % degree:
        yield Problem(at, f"is {degree}, which does not divide {key} ({cp}). Use {either(divisors(cp))}.")


def _topology_problems(spec: Spec) -> Iterator[Problem]:
    topology, at = spec.topology, ("topology", "ulysses")
    yield from _degree_problems(at, topology.ulysses, topology.cp)
    if topology.dp is not None:
        yield from _degree_problems(("topology", "ep"), topology.ep, topology.dp * topology.cp, "dp x cp")
    if topology.splits_experts and topology.tp > 1:
        yield Problem(("topology", "ep"), "cannot be combined with topology.tp. Remove one or the other.")
    implied = {"ring": 1, "ulysses": topology.cp}.get(topology.strategy)
    overridden = any(layer.strategy not in (None, topology.strategy) for layer in spec.attention.values())
    if implied is not None and topology.ulysses not in (None, implied) and not overridden:
        yield Problem(
            at,
            f"is {topology.ulysses}, but the {topology.strategy} strategy has an all-to-all degree of {implied}. "
            "Remove it, or use `strategy: hybrid`.",
        )


def _strategy_key_problems(spec: Spec) -> Iterator[Problem]:
    topology, at = spec.topology, ("topology", "inner_ring")
    asked = {topology.strategy, *(layer.strategy for layer in spec.attention.values())}
    for key, users in (("inner_ring", ("ring", "hybrid")), ("buffer_tokens", ("direct",))):
        if getattr(topology, key) is not None and asked.isdisjoint({"auto", *users}):
            text = f"has no effect under the {topology.strategy} strategy. Remove it, or use {either(users)}."
            yield Problem(("topology", key), text)
    degrees = {sequence.ulysses or topology.ulysses or 1 for sequence in spec.sequences.values()}
    rings = {topology.cp // degree for degree in degrees if topology.cp % degree == 0} if "hybrid" in asked else set()
    for ring in sorted({topology.cp, *rings} - {1} or {1}):
        if ring % (topology.inner_ring or 1):
            text = f"is {topology.inner_ring}, which does not divide the ring degree ({ring})."
            yield Problem(at, f"{text} Use {either(divisors(ring))}.")
            break


def _memory_problems(spec: Spec) -> Iterator[Problem]:
    if spec.memory.offload and spec.memory.checkpoint == "none":
        yield Problem(("memory", "offload"), "moves checkpoints, and there are none. Add `checkpoint: layers`.")


def _sequence_problems(spec: Spec, name: str) -> Iterator[Problem]:
    sequence, at = spec.sequences[name], ("sequences", name)
    yield from _degree_problems((*at, "cp"), sequence.cp, spec.topology.cp)
    key = f"sequences.{name}.cp" if sequence.cp else "topology.cp"
    yield from _degree_problems((*at, "ulysses"), sequence.ulysses, cp_of(spec, name), key)
    yield from _feeds_problems(spec, name)
    if sequence.equal_shards and (sequence.layout != "balanced" or cp_of(spec, name) < spec.topology.cp):
        yield Problem((*at, "equal_shards"), "needs `layout: balanced` over all ranks. Set that, or remove it.")
    if sequence.share_prefixes and (sequence.feeds or cp_of(spec, name) < spec.topology.cp):
        yield Problem((*at, "share_prefixes"), "needs a decoder's sequence over all ranks. Remove it.")
    if name == "batch":
        yield Problem(at, "has the name of the batch dim. Rename it.")
    layers = [layer for layer in spec.attention.values() if layer.sequence == name]
    if sequence.prefix is not None and not any(layer.mask == "prefix_lm" for layer in layers):
        yield Problem((*at, "prefix"), "has no effect without `mask: prefix_lm`. Add that to a layer type.")
    try:
        shape = batch_of(spec, sequence, at)
    except ProblemsError as error:
        yield from error.problems
        return
    if shape is not None and not shape.homes and None not in (spec.batch, shape.batch) and spec.batch != shape.batch:
        yield Problem((*at, "documents"), f"list {shape.batch} rows, but batch is {spec.batch}. Make them agree.")


def _feeds_problems(spec: Spec, name: str) -> Iterator[Problem]:
    sequence, at = spec.sequences[name], ("sequences", name)
    if sequence.feeds is None:
        return
    target, others = sequence.feeds.sequence, [other for other, each in spec.sequences.items() if not each.feeds]
    if target not in others:
        mend = f"Use {either(others)}." if others else "Add the decoder's sequence."
        yield Problem((*at, "feeds", "sequence"), f"is {target}, which is not a decoder's sequence. {mend}")
    if sequence.documents and isinstance(sequence.documents[0], tuple):
        yield Problem((*at, "documents"), "are listed by row, but a tower packs all rows into one. Write one list.")
    if not any(layer.sequence == name for layer in spec.attention.values()):
        yield Problem((*at, "feeds"), f"needs the tower's layers. Add a layer type with `sequence: {name}`.")


def _attention_problems(spec: Spec, name: str) -> Iterator[Problem]:
    layer, at, tp = spec.attention[name], ("attention", name), spec.topology.tp
    if layer.sequence is None:
        yield Problem((*at, "sequence"), f"is missing, and there are several. Use {either(spec.sequences)}.")
    named = {layer.kv_sequence: "kv_sequence", layer.sequence: "sequence"}
    for sequence, key in named.items():
        if sequence is not None and sequence not in spec.sequences:
            yield Problem((*at, key), f"is {sequence}, which is not in sequences. {suggest(sequence, spec.sequences)}")
    if (layer.latent_dim is None) != (layer.rope_dim is None):
        yield Problem(at, "has only one of latent_dim and rope_dim. Latent attention needs both.")
    if layer.latent_dim and layer.kv_heads not in (None, layer.heads):
        yield Problem((*at, "kv_heads"), "differs from heads, but a latent makes a key for each head. Remove it.")
    if layer.mask == "causal" and isinstance(layer.window, tuple) and layer.window[1] > 0:
        yield Problem((*at, "window"), "reaches to the right, where a causal mask hides all. Use `mask: full`.")
    if layer.heads and layer.kv_heads and layer.heads % layer.kv_heads:
        text = f"is {layer.kv_heads}, which does not divide heads ({layer.heads})."
        yield Problem((*at, "kv_heads"), f"{text} Use {either(divisors(layer.heads))}.")
    elif (shared := layer.kv_heads or layer.heads) and shared % tp:
        text = f"is {tp}, which does not divide the {shared} KV heads of attention.{name}."
        yield Problem(("topology", "tp"), f"{text} Use {either(divisors(shared))}.")
    if layer.kv_sequence != layer.sequence:
        for sequence in named:
            if sequence in spec.sequences and cp_of(spec, sequence) < spec.topology.cp:
                text = f"is below topology.cp, but attention.{name} joins two sequences over all ranks. Remove it."
                yield Problem(("sequences", sequence, "cp"), text)
        if layer.chunk is not None:
            yield Problem((*at, "chunk"), "is defined only within one sequence. Remove it, or kv_sequence.")
        if layer.mask == "prefix_lm":
            yield Problem((*at, "mask"), "is prefix_lm, which is defined only within one sequence. Use full.")


def _mixer_problems(spec: Spec, name: str) -> Iterator[Problem]:
    mixer, at = spec.mixers[name], ("mixers", name)
    if mixer.sequence not in spec.sequences:
        yield Problem((*at, "sequence"), f"is {mixer.sequence or 'missing'}. Use {either(spec.sequences)}.")
    sets = _MIXER_KEYS[mixer.kind]
    given = {key for key, value in mixer if value is not None} - {"kind", "sequence", "layers"}
    last = max((index for index, keys in enumerate(sets) if given.intersection(keys)), default=0)
    needed = [key for keys in sets[: last + 1] for key in keys]
    if mixer.compress_rate and (mixer.compress_width or 0) % mixer.compress_rate:
        yield Problem((*at, "compress_width"), f"is {mixer.compress_width}. Use a multiple of {mixer.compress_rate}.")
    for key in (key for key in needed if key not in given):
        yield Problem((*at, key), f"is missing. A {mixer.kind} layer needs {', '.join(needed)}.")
    for key in sorted(given.difference(needed)):
        yield Problem((*at, key), f"has no meaning for a {mixer.kind} layer. Remove it.")


def _tensor_problems(spec: Spec, *, named: bool) -> Iterator[Problem]:
    for name, tensor in spec.tensors.items():
        # Without `sequences`, a model may yet bring sequences of other names.
        if named and not any(dim in spec.sequences for dim in tensor.dims):
            text = f"name no sequence. Call the dim to split {either(spec.sequences)}."
            yield Problem(("tensors", name, "dims"), text)
