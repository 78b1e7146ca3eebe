"""Estimate every option for one sequence, simulate the promising ones, and take the best."""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cache

from planner.auto import options
from planner.auto.choice import TIE, Alternative, Choice
from planner.auto.estimate import Estimate, Price
from planner.auto.options import Option
from planner.binding.bound_plan import BoundPlan
from planner.cost.machine import Machine
from planner.cost.mixers import price_mixer
from planner.cost.prediction import predict
from planner.ir.batch_shape import Shape
from planner.ir.ranges import RangeTable
from planner.schedule.strategies import exchange_degree
from planner.spec.resolve import cp_of
from planner.spec.schema import Spec
from planner.spec.yaml_reader import Origin

_UNEVEN = 1.05
# An option is simulated if its estimate comes this near to the best so far.
_NEAR = 1.1
# Without a limit, speed may be bought with at most this many times the memory of the leanest option.
_GREEDY = 3
# Stand-ins for sizes that a spec leaves open, for each tensor-parallel rank.
_USUAL_HEADS, _USUAL_HEAD_DIM = 8, 128
OVER_LIMIT = "over the memory limit"
# From the mildest to the worst.
_REJECTIONS = (None, "over 3 times the memory", "even only for this batch", "uneven work", "uneven tokens", OVER_LIMIT)


class Search:
    """shapes: the sequence, and those whose keys it reads. A layer type that lacks its keys is not priced."""

    def __init__(
        self,
        machine: Machine,
        origin: Origin,
        spec: Spec,
        sequence: str,
        shapes: Mapping[str, Shape],
        masked: Collection[str],
    ) -> None:
        self._machine, self._origin = machine, origin
        self._spec, self._sequence, self._shapes, self._masked = spec, sequence, shapes, masked
        self._layer_types = options.layer_types_of(spec, sequence)
        self._priced = [layer_type for layer_type, layer in self._layer_types.items() if layer.kv_sequence in shapes]
        self._limit = spec.topology.memory_limit
        self._placed: dict[tuple[str, int], BoundPlan] = {}
        self._estimate: Callable[[str, int, str, int], Estimate] = cache(
            lambda layout, degree, layer_type, exchange: Estimate(
                machine, self._placed[layout, degree], layer_type, exchange
            )
        )
        self._guess: Callable[[str, int, str, str], Price] = cache(self._guess_price)
        self._simulate: Callable[[str, int, str, str], Price] = cache(self._simulated_price)

    def run(self) -> Choice:
        """The winner is over the memory limit only if all are."""
        found = self._with_rejections([self._total(option, simulated=False) for option in self._options()])
        order = {each.option: index for index, each in enumerate(found)}
        found.sort(key=lambda each: (self._standing(each), each.seconds))
        # The allowance is counted in rounds and not timed, so that all ranks stop at the same place.
        allowance, best = 48 + self._spec.topology.cp // 8, None
        for index, guess in enumerate(found):
            rounds = sum(self._guess(*key).rounds + 2 for key in self._keys(guess.option))
            if best is not None and best.rejected_because != OVER_LIMIT:
                hopeless = (self._standing(guess), guess.seconds) > (self._standing(best), best.seconds * _NEAR)
                if hopeless or rounds > allowance:
                    continue
            elif self._limit is None and rounds > allowance:
                break
            elif best is not None and guess.memory > 1.5 * best.memory:
                continue
            allowance -= rounds
            found[index] = self.simulated(guess.option, guess.rejected_because)
            best = self._best([each for each in found if each.simulated], order)
        best = best or self._best(found, order)
        others = sorted((each for each in found if each is not best), key=lambda e: (self._standing(e), e.seconds))
        return Choice(best.option, (best, *others))

    def simulated(self, option: Option, rejected_because: str | None = None) -> Alternative:
        self._place(option.layout, option.degree)
        total = self._total(option, simulated=True)
        over = self._limit is not None and total.memory > self._limit
        return total._replace(
            rejected_because=OVER_LIMIT if over else None if rejected_because == OVER_LIMIT else rejected_because
        )

    def _options(self) -> Iterator[Option]:
        """In the order that breaks ties."""
        spec, sequence = self._spec, self._sequence
        for degree in options.degrees(spec, sequence):
            seen: list[RangeTable] = []
            layouts = options.layouts(spec, sequence, self._shapes[sequence], degree, self._masked)
            open_to = [options.strategies(spec, sequence, layer, degree) for layer in self._layer_types.values()]
            for layout in layouts:
                table = self._place(layout, degree).layout(sequence)
                if any(map(table.same, seen)):
                    continue
                seen.append(table)
                names = dict.fromkeys(name for own in open_to for name in own)
                alike = [tuple(name if name in own else own[0] for own in open_to) for name in names]
                mixed = tuple(
                    self._fastest(layout, degree, *each) for each in zip(self._layer_types, open_to, strict=True)
                )
                for strategies in dict.fromkeys([*alike, mixed]):
                    # Under Ulysses alone the layout changes nothing.
                    if layout == layouts[0] or set(strategies) != {"ulysses"}:
                        yield Option(layout, degree, strategies)

    def _fastest(self, layout: str, degree: int, layer_type: str, strategies: list[str]) -> str:
        if layer_type not in self._priced:
            return strategies[0]
        prices = {name: self._guess(layout, degree, layer_type, name) for name in strategies}
        limit = self._limit or _GREEDY * min(price.memory for price in prices.values())
        return min(strategies, key=lambda name: (max(prices[name].memory, limit), prices[name].seconds))

    def _with_rejections(self, found: list[Alternative]) -> list[Alternative]:
        share = self._shapes[self._sequence].length / self._spec.topology.cp
        tokens, work, memory = (min(getattr(each, key) for each in found) for key in ("tokens", "work", "memory"))

        def rejected_because(each: Alternative) -> str | None:
            if self._limit is not None and each.memory > self._limit:
                return OVER_LIMIT
            # The rest of the model, which is not priced, takes as long as the rank with the most tokens.
            if each.tokens > _UNEVEN * tokens + 1 / share:
                return "uneven tokens"
            # Even work is fast on any machine, where saved steps pay only on some.
            if each.work > _UNEVEN * work and not self._machine.stated:
                return "uneven work"
            if each.option.layout == "contiguous" and self._by_luck(each.option):
                return "even only for this batch"
            return "over 3 times the memory" if self._limit is None and each.memory > _GREEDY * memory else None

        return [each._replace(rejected_because=rejected_because(each)) for each in found]

    @staticmethod
    def _standing(each: Alternative) -> int:
        return _REJECTIONS.index(each.rejected_because)

    def _by_luck(self, option: Option) -> bool:
        """Whether a contiguous layout's balance hangs on the order of the documents, which each batch changes."""
        shape, layers = self._shapes[self._sequence], zip(self._layer_types.values(), option.strategies, strict=True)
        longest, ring = (
            max(max(row.documents) for row in shape.rows),
            cp_of(self._spec, self._sequence) // option.degree,
        )
        reaches = [
            min(longest, each.window_size or longest, each.chunk or longest) for each, s in layers if s != "ulysses"
        ]
        return shape.packed and 8 * ring * max(reaches, default=0) > shape.length

    def _best(self, found: list[Alternative], order: Mapping[Option, int]) -> Alternative:
        standing = min(map(self._standing, found))
        found = [each for each in found if self._standing(each) == standing]
        if found[0].rejected_because == OVER_LIMIT:
            return min(found, key=lambda each: each.memory)
        for key, margin in (("seconds", TIE), ("memory", 1.1), ("sent", 1.1)):
            least = min(getattr(each, key) for each in found)
            found = [each for each in found if getattr(each, key) <= least * margin]
        return min(found, key=lambda each: order[each.option])

    def _keys(self, option: Option) -> list[tuple[str, int, str, str]]:
        layer_types = zip(self._layer_types, option.strategies, strict=True)
        return [
            (option.layout, option.degree, layer_type, strategy)
            for layer_type, strategy in layer_types
            if layer_type in self._priced
        ]

    def _total(self, option: Option, *, simulated: bool) -> Alternative:
        prices = [(self._simulate if simulated else self._guess)(*key) for key in self._keys(option)]
        layers = [self._layer_types[layer_type].layers or 1 for layer_type in self._priced]
        seconds = [count * price.seconds for count, price in zip(layers, prices, strict=True)]
        tokens = self._placed[option.layout, option.degree].layout(self._sequence).sizes()
        mixer_seconds, mixer_sent = self._placed[option.layout, option.degree].derived(
            _mixers, self._machine, self._sequence
        )
        return Alternative(
            option,
            seconds=sum(seconds) + mixer_seconds,
            sent=sum(count * price.sent for count, price in zip(layers, prices, strict=True)) + mixer_sent,
            memory=max(price.memory for price in prices),
            work=sum(time * price.work for time, price in zip(seconds, prices, strict=True)) / (sum(seconds) or 1),
            tokens=int(tokens.max()) * len(tokens) / int(tokens.sum()),
            simulated=simulated,
        )

    def _guess_price(self, layout: str, degree: int, layer_type: str, strategy: str) -> Price:
        exchange = exchange_degree(strategy, cp=cp_of(self._spec, self._sequence), ulysses=degree)
        return self._estimate(layout, degree, layer_type, exchange).price(strategy)

    def _simulated_price(self, layout: str, degree: int, layer_type: str, strategy: str) -> Price:
        placed = self._placed[layout, degree]
        layer = placed.spec.attention[layer_type].model_copy(update={"strategy": strategy})
        spec = placed.spec.model_copy(update={"attention": {layer_type: layer}})
        trial = BoundPlan(spec, self._origin, self._shapes, {}, placed.layouts())
        found = predict(trial, layer_type)
        sent, memory = float(found.sent.max()), float(found.memory.max())
        return self._guess(layout, degree, layer_type, strategy)._replace(
            seconds=found.seconds, sent=sent, memory=memory
        )

    def _place(self, layout: str, degree: int) -> BoundPlan:
        """The plan with this layout, on which all strategies are tried."""
        if (layout, degree) not in self._placed:
            spec, tp = self._spec, self._spec.topology.tp
            first = (options.strategies(spec, self._sequence, layer, degree)[0] for layer in self._layer_types.values())
            spec = options.pinned(spec, self._sequence, Option(layout, degree, tuple(first)))
            attention = {}
            for layer_type, layer in spec.attention.items():
                if layer.sequence in self._shapes and layer.kv_sequence in self._shapes:
                    heads = layer.heads or layer.kv_heads or _USUAL_HEADS * tp
                    sizes = {"heads": heads, "head_dim": layer.head_dim or _USUAL_HEAD_DIM}
                    attention[layer_type] = layer.model_copy(update=sizes)
            spec = spec.model_copy(update={"attention": attention})
            self._placed[layout, degree] = BoundPlan(spec, self._origin, self._shapes, {})
        return self._placed[layout, degree]


def _mixers(placed: BoundPlan, machine: Machine, sequence: str) -> tuple[float, float]:
    """The seconds and the bytes of all of a sequence's mixers. They follow the layout, and no strategy."""
    seconds = sent = 0.0
    for name, mixer in placed.spec.mixers.items():
        if mixer.sequence == sequence:
            price, layers = price_mixer(placed, machine, name), mixer.layers or 1
            seconds, sent = seconds + layers * price.seconds, sent + layers * float(price.sent.max())
    return seconds, sent
