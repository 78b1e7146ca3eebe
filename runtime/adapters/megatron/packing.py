"""From the tensors' shape and Megatron's `PackedSeqParams` to the documents of the whole sequence."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from torch import Tensor

from planner.backend import Row, Shape, documents_between
from runtime.adapters.megatron.host import Host


def is_packed(params: object) -> bool:
    return getattr(params, "cu_seqlens_q", None) is not None or getattr(params, "cu_seqlens_q_padded", None) is not None


def packed_shape(params: Any, host: Host, *, cp: int, tokens: int, rows: int, causal: bool) -> Shape:
    """tokens: this rank's, over all `rows`. MindSpeed's boundaries run on through the rows of a batch."""
    if getattr(params, "local_cp_size", None) not in (None, cp):
        raise ValueError(f"packed_seq_params.local_cp_size is {params.local_cp_size}, but the plan has cp {cp}.")
    if (mode := getattr(params, "cp_partition_mode", None)) not in (None, "zigzag"):
        raise ValueError(f"packed_seq_params.cp_partition_mode is {mode!r}. Only zigzag is supported.")
    real, padded = (_boundaries(params, suffix, host) for suffix in ("", "_padded"))
    ends = padded or real
    if host.is_mindspeed and ends[-1] * host.ring_degree == tokens * cp:
        ends = [end * host.ring_degree for end in ends]
    if ends[-1] != tokens * cp:
        raise ValueError(
            f"packed_seq_params ends at {ends[-1]} tokens, but {cp} CP ranks with {tokens} each hold {tokens * cp}. "
            "Give the boundaries of the whole pack, with its padding, as cu_seqlens_q_padded."
        )
    documents = documents_between(ends, ("packed_seq_params", "cu_seqlens_q"))
    if rows > 1:
        return _in_rows(ends, rows)
    # Pads end their document, so under a causal mask no real token sees them.
    if causal or host.is_mindspeed or not (real and padded):
        return Shape((Row(documents),))
    return Shape((Row(documents, _padding(real, padded)),))


def check_cut(shape: Shape, host: Host, cp: int) -> None:
    """The host can have cut only whole chunks. With other lengths it has lost tokens."""
    if cp > 1 and host.layout != "contiguous":
        chunks = 2 * cp // (host.ulysses or 1)
        if uneven := [size for size in shape.rows[0].documents if size % chunks]:
            raise ValueError(
                f"{host.name} cuts each document into {chunks} equal chunks, but one has {uneven[0]} tokens. "
                f"Pad each to a multiple of {chunks}, or cut the batch with runtime.shard_megatron_batch."
            )


def _boundaries(params: object, suffix: str, host: Host) -> list[int]:
    """With a leading 0, or empty where they are not given."""
    queries, keys = (getattr(params, f"cu_seqlens_{side}{suffix}", None) for side in ("q", "kv"))
    if queries is None:
        return []
    ends = _as_list(queries)
    if keys is not None and keys is not queries and _as_list(keys) != ends:
        raise ValueError(f"cu_seqlens_kv{suffix} differs from cu_seqlens_q{suffix}. Only self-attention is supported.")
    return [0, *ends] if host.is_mindspeed and ends[:1] != [0] else ends


def _as_list(boundaries: Tensor | Sequence[int]) -> list[int]:
    return list(boundaries.flatten().tolist() if isinstance(boundaries, Tensor) else boundaries)


def _padding(real: list[int], padded: list[int]) -> tuple[tuple[int, int], ...]:
    lengths, slots = [stop - start for start, stop in pairwise(real)], list(pairwise(padded))
    if len(lengths) != len(slots) or any(not 0 <= n <= b - a for n, (a, b) in zip(lengths, slots, strict=True)):
        raise ValueError("Each document of cu_seqlens_q must fit into its place in cu_seqlens_q_padded.")
    return tuple((start + n, stop) for n, (start, stop) in zip(lengths, slots, strict=True) if start + n < stop)


def _in_rows(ends: list[int], rows: int) -> Shape:
    length = ends[-1] // rows
    edges = list(accumulate([length] * rows, initial=0))
    if not set(edges) <= set(ends):
        raise ValueError(f"A document of packed_seq_params runs over the end of a row of {length} tokens.")
    inside = (sorted({end for end in ends if start <= end <= stop}) for start, stop in pairwise(edges))
    return Shape.of_rows([Row(tuple(b - a for a, b in pairwise(row))) for row in inside])
