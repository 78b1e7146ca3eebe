"""`flex_attention` on shards."""

from typing import Any


def flex_attention(*args: Any, **kwargs: Any) -> Any:
    return NotImplemented
