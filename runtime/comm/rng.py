"""Copy one rank's RNG state to others: that of torch on the host and on the device, of numpy, and of Python."""

import pickle
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from runtime.comm.transport import Group

RngState = Mapping[str, bytes]
"""The pickled state of each generator, by name."""


def get_rng_state(device: torch.device) -> RngState:
    states = {
        "python": random.getstate(),
        "numpy": np.random.get_state(legacy=False),
        "torch": torch.get_rng_state().numpy(),
    }
    if device.type not in ("cpu", "meta"):
        states["device"] = torch.get_device_module(device).get_rng_state(device).numpy()
    return {name: pickle.dumps(state) for name, state in states.items()}


def set_rng_state(state: RngState, device: torch.device) -> None:
    """Generators that `state` leaves out stay as they are."""
    setters: dict[str, Callable[[Any], object]] = {
        "python": random.setstate,
        "numpy": np.random.set_state,
        "torch": lambda array: torch.set_rng_state(torch.tensor(array, device="cpu")),
        "device": lambda array: torch.get_device_module(device).set_rng_state(
            torch.tensor(array, device="cpu"), device
        ),
    }
    for name, pickled in state.items():
        setters[name](pickle.loads(pickled))


def broadcast_rng_state(group: Group, device: torch.device) -> RngState:
    """Give all ranks the first rank's RNG state. Collective.

    Returns:
        The former state of the generators that this changed.
    """
    if group.size == 1:
        return {}
    own = get_rng_state(device)
    first: RngState = group.broadcast_object(own, "share the RNG state")
    changed = [name for name in own if own[name] != first[name]]
    set_rng_state({name: first[name] for name in changed}, device)
    return {name: own[name] for name in changed}


@contextmanager
def first_ranks_rng(group: Group, device: torch.device) -> Iterator[None]:
    """Inside, all ranks draw what the first would draw alone. Collective.

    Afterwards, generators that were equal are still equal, and the others are back where they were.
    """
    former = broadcast_rng_state(group, device)
    try:
        yield
    finally:
        set_rng_state(former, device)
