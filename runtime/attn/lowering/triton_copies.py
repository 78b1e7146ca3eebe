"""The launch that packs all messages of a transfer, or unpacks them."""

from collections.abc import Sequence
from math import gcd

import numpy as np
import torch
from torch import Tensor

from runtime.base.upload import upload
from runtime.comm.wire import WireLayout
from runtime.kernels.triton import copy as kernels
from runtime.kernels.triton.config import padded

# The elements that one program moves at a time, and the most of them that come from one token.
_PROGRAM_SIZE, _LONGEST_CHUNK = 4096, 1024


class Copy:
    def __init__(self, layout: WireLayout, device: torch.device, *, packs: bool) -> None:
        (local_tokens, local_heads), form, segments = layout.size, layout.form, layout.distinct()
        units = [gcd(8, width, *(planes[i].offset for _, planes in segments)) for i, width in enumerate(form.widths)]
        tables = []
        for segment, planes in segments:
            tokens = (np.arange(form.batch)[:, None] * local_tokens + segment.token_list()).ravel()
            heads = segment.size[1]
            places = (
                (plane.offset + np.arange(len(tokens)) * heads * width) // unit
                for plane, width, unit in zip(planes, form.widths, units, strict=True)
            )
            first_cells = tokens * local_heads + segment.heads.start
            tables.append(np.column_stack([first_cells, np.full(len(tokens), heads), *places]))
        table, most_heads = np.concatenate(tables), max(segment.size[1] for segment, _ in segments)
        chunk = min(padded(most_heads * max(form.widths)), _LONGEST_CHUNK)
        self._dtypes, self._grid = form.dtypes, (-(-len(table) * chunk // _PROGRAM_SIZE),)
        self._fixed = {"TABLE": upload(table, device), "lines": len(table), "most_heads": most_heads, "PACKS": packs}
        self._fixed |= {"WIDTHS": form.widths, "UNITS": tuple(units), "LINES": _PROGRAM_SIZE // chunk, "CHUNK": chunk}

    def __call__(self, tensors: Sequence[Tensor], buffer: Tensor) -> None:
        kernels.copy_kernel[self._grid](tuple(tensors), tuple(map(buffer.view, self._dtypes)), **self._fixed)
