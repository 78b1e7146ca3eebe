"""The fullest rank's memory at each moment of a step at which it can be the highest."""

from collections.abc import Iterator
from typing import NamedTuple

from planner.job.blocks import Norm, ParameterCounts, peak_of
from planner.job.workload import LayerGroup, Workload

# The runtime's chunk of the loss, on a CPU and on an accelerator, and its bucket of gradients.
_LOSS_TOKENS = (256, 2048)
_BUCKET_ELEMENTS = 1 << 23
_STATES = {"adamw": 2, "adamw_8bit": 0, "adafactor": 0, "muon": 1, "sgd": 0}


class Moment(NamedTuple):
    """parts: bytes by what they hold."""

    name: str
    parts: dict[str, float]

    @property
    def total(self) -> float:
        return sum(self.parts.values())


def peak_moment(work: Workload) -> Moment:
    return max(_Step(work).moments(), key=lambda moment: moment.total)


def host_bytes(work: Workload) -> float:
    """The offloaded checkpoints of one rank."""
    return sum(run.count * run.hidden for run in work.runs) if work.spec.memory.offload else 0


class _Step:
    """A step after the first, so the optimizer has its state. Gradients are freed between steps."""

    def __init__(self, work: Workload) -> None:
        self.work, self.on_device = work, work.hardware.launch_us is not None
        self.is_sharded = work.spec.topology.weights != "replicated"
        self.all_gradients = self._gradients(work.weights)

    def moments(self) -> Iterator[Moment]:
        work = self.work
        saved = self._inputs() + sum(run.count * self._saved(run) for run in work.runs)
        yield from self._loss(saved)
        # Under FSDP2 the head's gradient stays whole until the end of backward.
        whole = self._gathered(self._trained(work.head))
        gradients = 0.0 if self.is_sharded else self._gradients(work.head)
        for run in reversed([run for run in work.runs if run.at.tokens]):
            each, own = self._saved(run), self._gradients(run.weights)
            # Memory changes evenly along a run, so it is highest at one of its ends.
            peak = peak_of([stage for block in run.layer for stage in block.held(run.at)])
            for done in {0, min(1, run.count - 1), run.count - 1}:
                below = saved - (done + 1) * each
                yield from self._layer(run, peak, below, gradients + done * own, whole, first=not done)
            saved, gradients = saved - run.count * each, gradients + run.count * own
        yield from self._end()

    def _moment(self, name: str, gradients: float, **others: float) -> Moment:
        work, training = self.work, self.work.spec.training
        held = work.held(work.weights)
        weights = held.frozen * work.item + held.trained * work.trained_item + work.quantized_bytes
        if training.master_weights and not self.is_sharded and not work.lora and not work.recomputes:
            # Autocast's rounded copies are saved for backward.
            weights += work.weights.trained * work.item * (work.item < work.trained_item)
        state = _STATES[training.optimizer] * self.all_gradients
        state += 2 * held.trained * (training.optimizer == "adamw_8bit")
        if training.optimizer == "muon":  # The embedding and the head are left to AdamW.
            state += self._gradients(work.root)
        gradients = self.all_gradients if training.micro_batches > 1 else gradients
        parts = {"weights": weights, "gradients": gradients, "optimizer": state}
        for label, size in others.items():
            parts[label.replace("_", " ")] = parts.get(label, 0) + size
        return Moment(name, parts)

    def _gradients(self, weights: ParameterCounts) -> float:
        return self.work.held(weights).trained * self.work.trained_item

    @staticmethod
    def _trained(weights: ParameterCounts) -> ParameterCounts:
        return weights._replace(frozen=0)

    def _gathered(self, *weights: ParameterCounts) -> float:
        return sum(map(self.work.gathered_bytes, weights)) if self.is_sharded else 0

    def _inputs(self) -> float:
        """The rotary cosines and sines of the rank's tokens, and the int64 ids and positions of the whole batch."""
        work, stack = self.work, self.work.architecture.decoder
        head_dim = max((layer.head_dim or 0 for layer in work.spec.attention.values()), default=0)
        return work.setting(stack).size(2 * head_dim) + 2 * 8 * work.shares[stack.sequence].total

    def _saved(self, run: LayerGroup) -> float:
        """What one layer leaves on the device between forward and backward."""
        spec = self.work.spec
        if not self.work.recomputes:
            return sum(stage.saved for block in run.layer for stage in block.held(run.at))
        kept = sum(cost.kept for cost in run.attention()) if spec.topology.keep_attention else 0
        return kept + (0 if spec.memory.offload else run.hidden)

    def _loss(self, saved: float) -> Iterator[Moment]:
        """The loss takes the gradients of its input and of the head in forward, in float32."""
        work, stack = self.work, self.work.architecture.decoder
        at, root = work.at_head, self._gathered(work.root)
        hidden, norm = at.size(stack.width), stack.norm.held(at)
        whole_head = work.architecture.embedding
        head_gradient = 0 if work.lora else whole_head * at.accum_item
        logits = min(_LOSS_TOKENS[self.on_device], at.tokens) * work.architecture.vocabulary * (at.item + at.accum_item)
        held = sum(stage.saved for stage in norm) + 2 * hidden + hidden * at.accum_item / at.item
        gathered = root + whole_head * at.item * (at.tp > 1)
        yield self._moment("the loss", 0, activations=saved, loss=held + head_gradient + logits, buffers=gathered)
        rounded = 0 if work.lora or at.item == at.accum_item else whole_head * at.item
        held -= hidden
        yield self._moment("the loss", 0, activations=saved, loss=held + head_gradient + rounded, buffers=2 * root)
        head = work.gathered_bytes(self._trained(work.head))
        yield self._moment("the last norm", 0, activations=saved + peak_of(norm), loss=head, buffers=root)

    def _layer(
        self, run: LayerGroup, peak: float, below: float, gradients: float, whole: float, *, first: bool
    ) -> Iterator[Moment]:
        """peak: of the layer's stages. below: what earlier layers have saved. whole: the root's unreduced gradients."""
        work = self.work
        # The gradient of the residual stream is held throughout.
        layer, kept = peak + run.hidden, 0.0
        if work.recomputes:
            norm = run.layer[0]
            layer -= run.hidden * (isinstance(norm, Norm) and norm.saves_input(run.at))
            # The next checkpoint is on its way back while this layer runs.
            kept = run.hidden * (1 + work.spec.memory.offload)
        unit = run.weights if run.is_unit else ParameterCounts()
        reduced = unit.trained * work.trained_item * self.is_sharded
        # FSDP2 holds this layer, the next one's all-gather, and the buffer of the last one's reduce-scatter.
        buffers = self._gathered(work.root, unit, unit) + whole + reduced * (not first)
        own = work.gathered_bytes(self._trained(run.weights))
        largest = run.weights.largest * work.item
        name = "a layer's backward"
        yield self._moment(name, gradients + largest, activations=below + kept, one_layer=layer, buffers=buffers)
        buffers += max(self._bucket(), self._gathered(unit) * (not self.on_device))
        yield self._moment(name, gradients + own, activations=below + kept, one_layer=run.hidden, buffers=buffers)

    def _bucket(self) -> float:
        """Replicated gradients are averaged in float32, a bucket at a time."""
        work = self.work
        if self.is_sharded or work.data_ranks == 1:
            return 0
        item = work.trained_item
        return min(_BUCKET_ELEMENTS, work.weights.trained) * (item + 4 * (item < 4))

    def _end(self) -> Iterator[Moment]:
        work, name = self.work, "the end of backward"
        root, hidden = self._trained(work.root), work.runs[-1].hidden
        # A tied embedding's gradient is made whole, and then added to the head's.
        second = 2 * work.gathered_bytes(self._trained(work.embedding)) * work.architecture.tied
        buffers = self._gathered(work.root, root) + second
        yield self._moment(name, self.all_gradients, one_layer=hidden, buffers=buffers)
        reduced = root.trained * work.trained_item * self.is_sharded * (2 - self.on_device)
        yield self._moment(name, self.all_gradients, buffers=max(self._gathered(root) + reduced, self._bucket()))
        # torch's AdamW makes the roots of all second moments at once on a device, and two of one tensor on a CPU.
        temporary = 2 * work.weights.largest * work.trained_item / work.shards
        if work.spec.training.optimizer == "adamw":
            temporary = self.all_gradients if self.on_device else temporary
        yield self._moment("the optimizer's step", self.all_gradients, optimizer=temporary)
