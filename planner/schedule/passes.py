"""The forward and backward steps of one layer type, derived from what its strategy emits."""

from dataclasses import dataclass, replace
from functools import cached_property

from planner.ir.bands import Bands
from planner.ir.steps import (
    BACKWARD_QUERIES,
    KEYS,
    PARTIAL,
    QUERIES,
    Attend,
    Merge,
    ShardSpec,
    Step,
    Transfer,
    Value,
    reverse,
    values,
)
from planner.schedule.latents import LatentRewrite
from planner.schedule.strategies import STRATEGIES
from planner.schedule.strategies.placed_layer import Layer
from planner.schedule.strategies.ulysses import exchange


@dataclass(frozen=True, eq=False)
class Pass:
    """Steps in the order in which they start, the values that they begin with, and those they must leave."""

    steps: tuple[Step, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]


@dataclass(frozen=True, eq=False)
class Schedule:
    """outer: the layer as the caller holds it. inner: as it is within the all-to-all, if there is one.

    latents: set where the caller's k and v are latents, which travel in place of the keys and values.
    """

    outer: Layer
    inner: Layer
    enter: tuple[Transfer, ...]
    rounds: tuple[Step, ...]
    leave: tuple[Transfer, ...]
    latents: LatentRewrite | None = None

    @classmethod
    def build(cls, layer: Layer, strategy: str, degree: int) -> "Schedule":
        enter, inner, leave = exchange(layer, degree)
        latents = LatentRewrite() if layer.latent else None
        return cls(layer, inner, tuple(enter), tuple(STRATEGIES[strategy](inner)), tuple(leave), latents)

    @property
    def mask(self) -> Bands:
        return self.outer.mask

    @property
    def result(self) -> Value:
        return Value("out", self.outer.queries)

    @property
    def kept(self) -> list[Value]:
        """What the rounds produce."""
        return values(("out", "lse"), self.inner.queries)

    @property
    def saved(self) -> list[Value]:
        """What backward needs of forward. It follows the rank's share: remote tokens are fetched again."""
        saved = (*_operands(self.inner), *self.kept)
        return list(self.latents.values(saved) if self.latents else saved)

    @cached_property
    def forward(self) -> Pass:
        steps = (*self.enter, *_with_returns(self.rounds), Merge("merge", self.inner.queries), *self.leave)
        return self._pass(steps, _operands(self.outer), (self.result, *self.saved))

    @cached_property
    def replay(self) -> Pass:
        """Forward again, for a recomputation that was handed `kept`."""
        return self._pass((*self.enter, *self.leave), (*_operands(self.outer), *self.kept), self.forward.outputs)

    @cached_property
    def backward(self) -> Pass:
        steps = (
            *(step.adjoint("all-to-all dout", ("dout",), "copy") for step in self.leave),
            *_with_returns(tuple(sorted(map(_again, self.rounds), key=lambda s: isinstance(s, Attend) and s.deferred))),
            *(_gradients_out(step) for step in self.enter),
        )
        gradients = (Value("dq", self.outer.queries), *values(("dk", "dv"), self.outer.keys))
        # The gradient of the sinks is taken from `dout` where the merge ran.
        outputs = (*gradients, Value("dout", self.inner.queries))
        return self._pass(steps, (*self.saved, Value("dout", self.outer.queries)), outputs)

    def _pass(self, steps: tuple[Step, ...], inputs: tuple[Value, ...], outputs: tuple[Value, ...]) -> Pass:
        if self.latents is None:
            return Pass(steps, inputs, outputs)
        return Pass(tuple(self.latents.steps(steps)), self.latents.values(inputs), self.latents.values(outputs))


def _operands(layer: Layer) -> tuple[Value, ...]:
    return (*values(QUERIES, layer.queries), *values(KEYS, layer.keys))


def _gradients_out(step: Transfer) -> Transfer:
    if step.tensors == QUERIES:
        return step.adjoint("all-to-all dq", ("dq",), "copy")
    # Several ranks may have read one KV head.
    return step.adjoint("all-to-all dkv", ("dk", "dv"), "add")


def _again(step: Step) -> Step:
    """The backward twin of a step in the rounds."""
    if isinstance(step, Attend):
        return replace(step, backward=True)
    assert isinstance(step, Transfer), "a strategy emits only transfers and attend steps"
    return replace(step, tensors=BACKWARD_QUERIES) if step.tensors == QUERIES else step


def _with_returns(rounds: tuple[Step, ...]) -> list[Step]:
    """After the last step that computes on remote tokens, send what it wrote to their owners.

    A relay sends on what it has summed one attend step later, so that this step hides the first hop.
    """
    last = {value.shard_spec: step for step in rounds if isinstance(step, Attend) for value in step.writes}
    steps: list[Step] = []
    at_relays: list[Transfer] = []
    for step in rounds:
        steps.append(step)
        if isinstance(step, Attend):
            remote = (held for held in (step.queries, step.keys) if held.remote and last.get(held) is step)
            returns = [_return(step, shard_spec) for shard_spec in remote]
            steps += [*at_relays, *returns]
            at_relays = [_return(each, each.target) for each in returns if each.target.remote]
    return steps + at_relays


def _return(step: Attend | Transfer, shard_spec: ShardSpec) -> Transfer:
    remote = shard_spec.remote
    assert remote is not None, "only a remote shard has somewhere to return to"
    tensors = tuple(value.tensor for value in step.writes if value.shard_spec is shard_spec)
    label = {PARTIAL: "parts", ("dq",): "dq"}.get(tensors, "dkv")
    name = f"reduce {label} {step.name.removeprefix('attend ')}"
    return Transfer(
        name if isinstance(step, Attend) else f"{step.name} from relays",
        "reduce",
        tensors,
        shard_spec,
        remote.owner,
        reverse(remote.links),
        "merge" if tensors == PARTIAL else "add",
        remote.used,
    )
