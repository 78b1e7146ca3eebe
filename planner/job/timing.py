"""The seconds of a step, by part."""

from collections import defaultdict
from math import log2

from planner.job.blocks import Block, Experts, ParameterCounts, Setting, forward_flops
from planner.job.workload import LayerGroup, Workload

# An unfused op reads and writes about this many bytes in forward for each that its block saves, and twice that back.
_MOVED_PER_SAVED = 3
# AdamW's foreach ops read or write each trained parameter's bytes this often.
_OPTIMIZER_PASSES = 20
# The host's time to queue a block's forward on an accelerator: ten ops of 10 us. Backward takes twice that.
_QUEUE_SECONDS = 100e-6


def step_parts(work: Workload) -> dict[str, float]:
    """A transfer counts only where no computation hides it."""
    rates, parts = _Rates(work), defaultdict[str, float](float)
    forward, backward = 0.0, 0.0
    for run in work.runs:
        if run.at.tokens:
            own, passes = _layer(work, rates, run)
            forward, backward = forward + run.count * passes[0], backward + run.count * passes[1]
            for name, each in own.items():
                parts[name] += run.count * each
    at, parts["moves"] = work.at_head, work.move_seconds
    logits = at.tokens * work.architecture.vocabulary
    loss = rates.matmul(2 * at.tokens * work.architecture.embedding * (2 if work.lora else 3))
    seconds = dict[str, float](parts) | {"loss": loss + rates.copy(logits * (3 * at.item + 6 * at.accum_item))}
    if work.shards > 1:
        root = 2 * rates.all_gather(work.root) + rates.reduce_scatter(work.root, work.trained_item)
        seconds["weights and gradients"] = seconds.get("weights and gradients", 0) + root
    seconds = {name: each * work.spec.training.micro_batches for name, each in seconds.items()}
    if work.shards == 1:
        # Gradients are averaged in float32, once a step. The embedding's is the last to be ready.
        every, last = (2 * rates.reduce_scatter(weights, 4) for weights in (work.weights, work.embedding))
        seconds["weights and gradients"] = last + rates.exposed(every - last, backward * (work.ep == 1))
    trained = work.held(work.weights).trained * work.trained_item
    seconds["optimizer"] = rates.copy(trained * (3 if work.spec.training.optimizer == "sgd" else _OPTIMIZER_PASSES))
    if work.spec.training.optimizer == "muon":
        seconds["optimizer"] += rates.matmul(_newton_schulz_flops(work))
    return {name: each for name, each in seconds.items() if each > 0}


def _newton_schulz_flops(work: Workload) -> float:
    """Muon takes five rounds of three products for each trained matrix, on every rank."""
    total = 0.0
    for run in work.runs:
        for linear in (linear for block in run.layer for linear in block.linears()):
            shapes = [(linear.inputs, linear.outputs)] * linear.copies
            if work.lora:
                shapes = [(work.lora, size) for size in (linear.inputs, linear.outputs) if linear.copies == 1]
            total += run.count * sum(5 * (4 * min(shape) ** 2 * max(shape) + 2 * min(shape) ** 3) for shape in shapes)
    return total


def model_flops(work: Workload) -> float:
    """Of one batch on one replica, as MFU counts them: the visible pairs, and nothing that is recomputed."""
    passes, total = 2 if work.lora else 3, 0.0
    for stack in work.architecture.stacks:
        tokens = work.shares[stack.sequence].total if stack.sequence in work.shares else 0
        whole = Setting(tokens, tokens, work.item, 1, 0, 1, {})
        total += passes * sum(count * forward_flops(block, whole) for count, layer in stack.runs for block in layer)
        total += passes * 2 * tokens * work.architecture.embedding * (stack is work.architecture.decoder)
    return total + 3 * sum(run.count * cost.flops for run in work.runs for cost in run.attention())


def _layer(work: Workload, rates: "_Rates", run: LayerGroup) -> tuple[dict[str, float], tuple[float, float]]:
    """The parts of one layer, and how long its forward and its backward compute."""
    at, costs, spec = run.at, list(run.attention()), work.spec
    products = [rates.matmul(forward_flops(block, at)) + rates.copy(_expert_bytes(block, at)) for block in run.layer]
    others = [rates.copy(_MOVED_PER_SAVED * _saved(block, at)) for block in run.layer]
    attention, attention_backward = sum(cost.forward for cost in costs), sum(cost.backward for cost in costs)
    again = sum(p + o for p, o, block in zip(products, others, run.layer, strict=True) if block.is_tiled) * (
        at.tiles > 1
    )
    if work.recomputes:
        again += sum(products) + sum(others)
        again += sum(cost.replay for cost in costs) if spec.topology.keep_attention else attention
    parts = {
        "attention": attention + attention_backward,
        "linear layers": sum(products) * (2 if work.lora else 3),
        "norms and activations": 3 * sum(others),
        "recomputation": again,
    }
    if at.tp > 1:
        # One all-reduce after each layer that is cut by its inputs, and in backward one for each of the others.
        cuts = [linear.cut for block in run.layer for linear in block.linears()]
        calls = cuts.count("inputs") * (1 + work.recomputes) + cuts.count("outputs") + (at.tiles > 1)
        parts["tensor parallelism"] = calls * rates.tp_all_reduce(run.hidden)
    for block in (block for block in run.layer if isinstance(block, Experts) and at.ep > 1):
        # There and back, in each pass. No computation hides them.
        calls, size = 2 * (2 + work.recomputes + (at.tiles > 1)), at.size(block.active * block.routed_width)
        parts["experts' all-to-all"] = calls * at.tiles * rates.all_to_all(size * block.skew(at.ep) / at.tiles)
    if work.hardware.launch_us is not None:
        calls = sum(at.tiles if block.is_tiled else 1 for block in run.layer) * (3 + work.recomputes + (at.tiles > 1))
        parts["host"] = max(calls * _QUEUE_SECONDS - sum(parts.values()), 0)
    forward = sum(products) + sum(others) + attention
    backward = sum(parts.values()) - forward
    if work.shards > 1 and run.is_unit:
        gather = rates.all_gather(run.weights)
        back = gather + rates.reduce_scatter(run.weights, work.trained_item)
        parts["weights and gradients"] = rates.exposed(gather, forward) + rates.exposed(back, backward)
    if spec.memory.offload:
        copy = run.hidden / rates.to_host
        parts["offload"] = max(copy - forward, 0) + max(copy - backward, 0) if work.hardware.launch_us else 2 * copy
    return parts, (forward, backward)


def _expert_bytes(block: Block, at: Setting) -> float:
    """An expert gets few tokens, so reading its weights adds to the time of its products, in each tile."""
    experts = (linear for linear in block.linears() if linear.copies > 1)
    return sum(linear.inputs * linear.outputs * linear.copies for linear in experts) * at.item * at.tiles / at.ep


def _saved(block: Block, at: Setting) -> float:
    return sum(stage.saved for stage in block.stages(at))


class _Rates:
    def __init__(self, work: Workload) -> None:
        self._work, hardware = work, work.hardware
        speeds = hardware.kernel.nearest(work.spec.dtype)[1]
        self._flops = (speeds.matmul_tflops or speeds.forward.tflops) * 1e12
        self._near, self._far = hardware.inside_node, hardware.between_nodes or hardware.inside_node
        self.to_host = (hardware.host_gb_per_s or self._far.gb_per_s) * 1e9

    def matmul(self, flops: float) -> float:
        return flops / self._flops

    def copy(self, moved_bytes: float) -> float:
        return moved_bytes / (self._work.hardware.memory_gb_per_s * 1e9)

    def exposed(self, transfer: float, computation: float) -> float:
        return max(transfer - computation, transfer * (1 - self._near.overlap))

    def all_gather(self, weights: ParameterCounts) -> float:
        experts = weights.split * self._work.item
        return self._over_holders(self._work.gathered_bytes(weights) - experts, experts)

    def reduce_scatter(self, weights: ParameterCounts, item: int) -> float:
        experts = weights.split * (not self._work.lora)
        return self._over_holders((weights.trained - experts) * item, experts * item)

    def _over_holders(self, dense: float, experts: float) -> float:
        """Bytes that dp x cp hold alike, and those of a rank's own experts."""
        ranks, ep = self._work.data_ranks, self._work.ep
        seconds = self._collective(dense, ranks, stride=self._work.spec.topology.tp)
        return seconds + (self._collective(experts, ranks // ep, stride=ep) if experts else 0)

    def all_to_all(self, size: float) -> float:
        """Over `ep`. size: what the busiest rank gets. Each rank's part that crosses nodes takes its own adapter."""
        ep = self._work.ep
        in_node = min(ep, self._work.ranks_per_node)
        near, far = size * (in_node - 1) / ep / self._near.gb_per_s, size * (ep - in_node) / ep / self._far.gb_per_s
        return max(near, far) * 1e-9 + (self._far if far else self._near).latency_us * 1e-6

    def tp_all_reduce(self, size: float) -> float:
        return 2 * self._collective(size, self._work.spec.topology.tp, stride=1)

    def _collective(self, size: float, ranks: int, *, stride: int) -> float:
        """One pass round a ring. Between nodes it has a channel through the adapter of each member in a node."""
        in_node = min(ranks, max(self._work.ranks_per_node // stride, 1))
        rate, link = min(self._near.gb_per_s, (self._near.peer_gb_per_s or 1e9) * max(in_node - 1, 1)), self._near
        if in_node < ranks:
            rate, link = min(rate, in_node * self._far.gb_per_s), self._far
        return size * (ranks - 1) / ranks / (rate * 1e9) + log2(ranks) * link.latency_us * 1e-6
