"""Make a forward or a backward fail on all ranks if it fails on one, so that they can all go on to the next batch."""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch.distributed as dist

from runtime.base.torch_internals import after_backward, on_backward_error
from runtime.comm.connection import Failure, FailureDomain
from runtime.comm.consistency import meet_for_backward
from runtime.comm.mesh import ParallelDims

_Listener = Callable[[], Callable[[BaseException], None] | None]


@contextmanager
def guarded_forward(parallel_dims: ParallelDims, *, with_replicas: bool) -> Iterator[None]:
    """Run a forward inside, after `agreement`. No rank leaves until all have finished, or all raise. Collective.

    with_replicas: as `agreement` was given it.
    """
    with_replicas |= parallel_dims.lockstep
    if (domain := parallel_dims.domain) is None or parallel_dims.world.size == 1:
        yield
        return
    domain.steps += 1
    try:
        yield
        _meet(parallel_dims, "end forward", with_replicas=with_replicas)
    except BaseException as error:
        failure = _give_up(domain, Failure.of(error, with_replicas=with_replicas), in_backward=False)
        if isinstance(error, RuntimeError) and _is_gloos(error) and _is_another_ranks(failure):
            raise failure.error("forward") from error
        raise
    finally:
        domain.steps -= 1


def tell_of_failure(parallel_dims: ParallelDims, error: BaseException) -> None:
    """End the other ranks' waits, after an error in a forward that is not guarded."""
    if parallel_dims.domain is not None and parallel_dims.world.size > 1:
        _give_up(parallel_dims.domain, Failure.of(error, with_replicas=True), in_backward=False)


class BackwardGuard:
    """One for each model."""

    def __init__(self) -> None:
        # The engine drops the callbacks of a backward that has failed, and this reference then dies with them.
        self._running: Callable[[], object] = lambda: None
        self.on_error: _Listener = lambda: None
        """A weak reference to a method, which is shown the error of a backward that has failed."""

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def enter(self, parallel_dims: ParallelDims, *, with_replicas: bool, meets: bool) -> None:
        """Call this from the hooks of a backward. The first call counts.

        meets: all ranks run this backward, so they may wait for each other at its start and its end.
        """
        if self._running() is not None or (domain := parallel_dims.domain) is None or parallel_dims.world.size == 1:
            return
        domain.reopen("begin backward", with_replicas=with_replicas)
        if meets:
            meet_for_backward(parallel_dims, with_replicas=with_replicas)

        def finish() -> None:
            self._running = lambda: None
            try:
                if meets:
                    _meet(parallel_dims, "end backward", with_replicas=with_replicas)
            except BaseException:
                _backward_failed(domain, with_replicas, self.on_error)
                raise
            domain.steps -= 1

        domain.steps += 1
        self._running = weakref.ref(finish, partial(_backward_failed, domain, with_replicas, self.on_error))
        # Queued three times over, so that it runs after the averaging of the gradients.
        after_backward(partial(after_backward, partial(after_backward, finish)))


def _backward_failed(domain: FailureDomain, with_replicas: bool, on_error: _Listener, *_: object) -> None:
    def tell(failure: Failure) -> None:
        try:
            _give_up(domain, failure, in_backward=True)
        finally:
            domain.steps -= 1

    def seen(error: BaseException) -> None:
        tell(Failure.of(error, with_replicas=with_replicas))
        if (listener := on_error()) is not None:
            listener(error)

    if not on_backward_error(seen):
        text = f"The backward of rank {dist.get_rank()} failed, and its own error says why."
        tell(Failure.unseen(text, with_replicas=with_replicas))


def _give_up(domain: FailureDomain, failure: Failure, *, in_backward: bool) -> Failure:
    first = domain.give_up(failure)
    for model in list(domain.models):
        model.after_failure(in_backward=in_backward)
    return first


def _meet(parallel_dims: ParallelDims, step: str, *, with_replicas: bool) -> None:
    (parallel_dims.world if with_replicas else parallel_dims.cp_tp).all_gather([0], step)


def _is_gloos(error: RuntimeError) -> bool:
    """FSDP2 and DTensor call the groups themselves, and pass on gloo's own words about a closed connection."""
    return "gloo/transport" in str(error) and not str(error).startswith("Step ")


def _is_another_ranks(failure: Failure) -> bool:
    return not failure.text.startswith(f"Rank {dist.get_rank()} ")
