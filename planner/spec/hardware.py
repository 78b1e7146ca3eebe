"""The keys of a hardware file, format version 1, and how a spec finds one."""

import math
import os
from functools import cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, field_validator, model_validator

from planner.errors import KeyPath, Problem, ProblemsError, SpecError, suggest
from planner.spec import values, yaml_reader
from planner.spec.files import read_text, shipped_folder
from planner.spec.validate import validate
from planner.spec.yaml_reader import Origin

FORMAT = "seqplan hardware"
VERSION = 1


def _real(least: float, most: float) -> BeforeValidator:
    def parse(value: Any) -> float:
        try:
            number = float(value) if type(value) in (int, float, str) else math.nan
        except (ValueError, OverflowError):
            number = math.nan
        if not least <= number <= most:
            raise ValueError(f"is {values.shown(value)}. Use a number from {least:g} to {most:,.0f}.")
        return number

    return BeforeValidator(parse)


Rate = Annotated[float, _real(1e-6, 1e9)]
Amount = Annotated[float, _real(0, 1e9)]
Count = Annotated[int, BeforeValidator(values.whole(1, 1 << 20))]


class _Part(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, defer_build=True)


class Speed(_Part):
    """One pass of the attention kernel."""

    tflops: Rate
    """On large tiles. A pair counts 2 x (head_dim + value_dim) operations forward, and about 2.5 times that back."""
    ragged_tflops: Rate | None = None
    """Of our Triton kernel, where it runs. It takes every tile but the large plain ones, and adds in place."""
    flash_tflops: Rate | None = None
    """Of FlashAttention 2, which takes all tiles under `kernel: cuda-flash`. Default: `tflops`."""
    call_us: Amount = 0
    """Microseconds for a call, whatever its size."""
    softmax_flops: Amount = 0
    """What a pair costs besides its products, as a number of operations."""
    diagonal_keys: Amount = 0
    """The hidden keys that a query pays for where a diagonal of the mask cuts its row."""


class Speeds(_Part):
    """The attention kernel and the linear layers on one dtype."""

    forward: Speed
    """The forward kernel."""
    backward: Speed
    """The backward kernel."""
    library_tile: Count | None = None
    """The shortest side from which a step's tiles go to a library in one variable-length call, at `tflops`.
    Default: only large plain tiles go to one, each in a call of its own."""
    matmul_tflops: Rate | None = None
    """Of the linear layers' products. Default: that of the forward kernel."""
    peak_tflops: Rate | None = None
    """The data sheet's rate, of which MFU is a share. Default: matmul_tflops."""


class Kernels(_Part):
    """The kernel's speed for each dtype. One that is absent takes the figures of the nearest."""

    bfloat16: Speeds | None = None
    """On bfloat16 tensors."""
    float16: Speeds | None = None
    """On float16 tensors."""
    float32: Speeds | None = None
    """On float32 tensors."""
    float64: Speeds | None = None
    """On float64 tensors."""

    @model_validator(mode="after")
    def _some(self) -> "Kernels":
        if not any(speeds for _, speeds in self):
            raise ValueError("lists no dtype. Add one, like `bfloat16: {forward: {tflops: 200}, backward: ...}`.")
        return self

    def nearest(self, dtype: str) -> tuple[str, Speeds]:
        order = list(type(self).model_fields)
        listed = [(name, speeds) for name, speeds in self if speeds]
        return min(listed, key=lambda entry: abs(order.index(entry[0]) - order.index(dtype)))


class Link(_Part):
    """How a rank reaches others. Rates count one direction, in 10^9 bytes a second."""

    gb_per_s: Rate
    """To all peers together."""
    peer_gb_per_s: Rate | None = None
    """To any one peer, where that is less."""
    one_peer_at_a_time: bool = False
    """A batch of sends and receives serves its peers in turn, as HCCL does before CANN 9. An all-to-all does not."""
    latency_us: Amount
    """Microseconds until the first byte of a transfer arrives."""
    overlap: Annotated[float, _real(0, 1)] = 1
    """The share of a transfer's time in which the rank can compute."""

    def rate(self, batched: bool) -> float:
        """To all peers together, in a batch of sends and receives or in an all-to-all."""
        return (self.peer_gb_per_s if batched and self.one_peer_at_a_time else None) or self.gb_per_s


class Hardware(_Part):
    """What the cost model knows of a machine."""

    format: str = FORMAT
    """Marks the file as a hardware file."""
    version: Count = VERSION
    """The version of this format."""
    name: str = "custom"
    """What `explain` calls it."""
    ranks_per_node: Count = 8
    """Holds unless topology.ranks_per_node is given."""
    kernel: Kernels
    """The attention kernel's speed."""
    strip: Count | None = None
    """Set where each tile is a call, and so is each strip of this many queries along a diagonal.
    Default: one call takes all the tiles of a step."""
    widens: bool = False
    """The kernel works on float32 copies of narrower operands, as on a CPU without instructions for them."""
    widened_queries: Count = 256
    """The most queries that such a kernel copies at a time."""
    widened_keys: Count = 1024
    """The most keys that it copies at a time."""
    step_us: Amount = 0
    """Microseconds that the host spends on each step of a plan."""
    message_us: Amount = 0
    """Microseconds that the host spends on each message that it sends or receives."""
    launch_us: Amount | None = None
    """Microseconds that the host spends to launch a kernel. Set where the host runs ahead of the device."""
    memory_gb_per_s: Rate
    """Bytes read and written by copies and sums, in 10^9 a second."""
    memory_gib: Rate | None = None
    """The memory of a device."""
    host_memory_gib: Rate | None = None
    """The host memory of a node, which offloaded checkpoints share."""
    host_gb_per_s: Rate | None = None
    """From a device to host memory or back, while all devices of the node copy. Default: as between nodes."""
    inside_node: Link
    """The links among the ranks of one node."""
    between_nodes: Link | None = None
    """Default: as inside a node."""

    @model_validator(mode="before")
    @classmethod
    def _ours(cls, data: Any) -> Any:
        if isinstance(data, dict) and "topology" in data:
            raise ValueError("is a spec. Name a preset, or a file that `runtime calibrate` wrote.")
        return data

    @field_validator("format")
    @classmethod
    def _known_format(cls, name: str) -> str:
        if name != FORMAT:
            raise ValueError(f"is {values.shown(name)}, not {FORMAT}. Is it the right file?")
        return name

    @field_validator("version")
    @classmethod
    def _known_version(cls, version: int) -> int:
        if version > VERSION:
            raise ValueError(f"is {version}, but this release reads up to {VERSION}. Upgrade seqplan.")
        return version


def presets() -> dict[str, Path]:
    return {file.stem: file for file in sorted((shipped_folder() / "hardware").glob("*.yaml"))}


@cache
def read_preset(name: str) -> Hardware:
    """The shipped files never change, and a search asks for one many times."""
    return read_hardware(presets()[name])


def read_hardware(path: Path) -> Hardware:
    data, lines = yaml_reader.parse(read_text(path), str(path))
    try:
        return _checked(data, ())
    except ProblemsError as error:
        located = map(Origin(str(path), lines).locate, error.problems)
        raise SpecError("\n".join(text.replace(": The spec ", ": The file ", 1) for text in located)) from None


def inline_hardware(data: Any, folder: Path) -> Any:
    """A spec's data in which a hardware file's figures stand for its name, so that the plan never needs it again."""
    topology = data.get("topology") if isinstance(data, dict) else None
    given, at = topology.get("hardware") if isinstance(topology, dict) else None, ("topology", "hardware")
    found: Hardware | str
    if isinstance(given, dict):
        found = _checked(given, at)
    elif isinstance(given, str | os.PathLike) and (name := os.fspath(given).strip()):
        # A preset goes first, so that a stray file cannot change the plan of one rank.
        found = name.lower().replace("_", "-")
        if found not in presets():
            paths = [place / os.path.expanduser(name) for place in (folder, Path())]
            path = next(filter(os.path.isfile, paths), None)
            if path is None:
                mend = f"{suggest(name, presets())} Or measure this machine with `runtime calibrate -o FILE`."
                raise ProblemsError(Problem(at, f"is {name}, which is neither a file nor a preset. {mend}"))
            found = read_hardware(path)
    else:
        return data
    return data | {"topology": data["topology"] | {"hardware": found}}


def _checked(data: Any, at: KeyPath) -> Hardware:
    try:
        return validate(Hardware, data, at, noun="a hardware file")
    except ProblemsError as error:
        # Under another format or version the other keys mean nothing.
        first = [problem for problem in error.problems if problem.path[len(at) :] in (("format",), ("version",))]
        raise ProblemsError(*first or error.problems) from None
