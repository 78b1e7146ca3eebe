"""A process group that can be waited on without blocking Ctrl-C, closed when a step fails, and opened again.

A rank that raises in a step leaves its peers waiting for messages that it will never send. So it leaves a note in
torch's store and closes its gloo connections, which ends those waits. Each peer reads the note, closes its own
connections and raises too. The next step makes the groups anew. Where all ranks raise at the same point, nothing is
in flight, and nothing is closed.
"""

import builtins
import json
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from typing import Any, Protocol, TypeVar
from weakref import WeakSet

import torch
import torch.distributed as dist

from runtime.base.meter import Meter
from runtime.base.process_groups import backends_of, gloo_batch_scheduling, new_group_of_members, store

# How long a rank that has failed waits for the others to fail at the same point, on gloo and on a device's backend.
GRACE_SECONDS, DEVICE_GRACE_SECONDS = 2.0, 10.0
_SIGNAL_CHECK = timedelta(milliseconds=200)
_UNUSED_TAG = 1 << 20

Own = TypeVar("Own", bound="Connection")


# Any other error, such as a dtype that the back end lacks, is this rank's own.
_OF_THE_WIRE = re.compile("gloo|[nh]ccl|timed? ?out|connection|abort|closed", re.IGNORECASE)


@dataclass(frozen=True)
class Failure:
    """What the ranks tell each other about a step that cannot finish.

    kind: the name of the error that the others raise. lost: the ranks that have died or stalled.
    with_replicas: the other replicas take part in the step too.
    """

    text: str
    kind: str = "RuntimeError"
    with_replicas: bool = True
    lost: list[int] = field(default_factory=list)

    @classmethod
    def of(cls, error: BaseException, *, with_replicas: bool) -> "Failure":
        known = (c for c in type(error).__mro__ if c is torch.OutOfMemoryError or c.__module__ == "builtins")
        text = f"Rank {dist.get_rank()} raised {type(error).__name__}: {error}"
        return cls(text[:2000], next(known).__name__ if isinstance(error, Exception) else "RuntimeError", with_replicas)

    @classmethod
    def unseen(cls, text: str, *, with_replicas: bool = True) -> "Failure":
        """An error that only the failing rank's caller gets to see, as autograd shows a backward's error to no one."""
        why = "This is an OutOfMemoryError whatever the cause, so that a loop which skips such a batch skips it here."
        return cls(f"{text} {why}", "OutOfMemoryError", with_replicas)

    def error(self, step: str) -> Exception:
        place = f"Step '{step}' on rank {dist.get_rank()}"
        if self.lost:
            return RuntimeError(f"{place} lost rank {', '.join(map(str, self.lost))}: {self.text}")
        kind = torch.OutOfMemoryError if self.kind == "OutOfMemoryError" else getattr(builtins, self.kind)
        try:
            error: Exception = kind(f"{place} cannot finish. {self.text}")
        except TypeError:  # Some, such as UnicodeError's kinds, take more than a message.
            error = RuntimeError(f"{place} cannot finish. {self.text}")
        return error


@dataclass(eq=False)
class Connection:
    """members: global ranks. index: this rank's place among them. A lone rank has no handle.

    timeout: set where seqplan made the group, and so may close it. domain: the groups that fail together with it.
    calls, pending: how many transfers this rank has started, and how many of them it has not awaited.
    on_device: a device's own backend has carried some. shared: torch uses the group too, through a DeviceMesh.
    """

    members: tuple[int, ...]
    index: int
    handle: dist.ProcessGroup | None = None
    timeout: timedelta | None = None
    domain: "FailureDomain | None" = None
    calls: int = 0
    pending: int = 0
    on_device: bool = False
    shared: bool = False
    closed_by: Failure | None = None
    before_turn: Callable[[], None] | None = None
    """Called before each transfer or `turn`. All members get here at the same place among the group's transfers."""
    meter: Meter = field(default_factory=Meter)
    _epoch: int = 0
    _waiter: ThreadPoolExecutor | None = None

    @property
    def size(self) -> int:
        return len(self.members)

    @property
    def peers(self) -> list[int]:
        return [member for index, member in enumerate(self.members) if index != self.index]

    def begin(self, step: str) -> None:
        """Call this before each transfer."""
        self.reopen(step)
        if self.before_turn is not None:
            self.before_turn()
        self.calls += 1
        self.pending += 1
        if self.domain is not None:
            self.domain.given_up.discard(self)

    @contextmanager
    def turn(self) -> Iterator[None]:
        """The transfers inside count as one, however many this batch needs."""
        listener = self.before_turn
        if listener is not None:
            listener()
        self.before_turn = None
        yield
        self.before_turn = listener

    def attempt(self, step: str, peers: Iterable[int], call: Callable[..., Any], *arguments: Any) -> Any:
        """Start or await a transfer. If that fails, the error names the rank that caused it."""
        began = time.perf_counter()
        try:
            return call(*arguments)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            if not (isinstance(error, dist.DistError) or _OF_THE_WIRE.search(str(error))):
                self._fail(Failure.of(error, with_replicas=True))
                raise
            failure = self.posted() or self._find_lost(peers, error)
            self._fail(failure)
            raise failure.error(step) from error
        except (KeyboardInterrupt, SystemExit) as error:
            self._fail(Failure.of(error, with_replicas=True))
            raise
        finally:
            self.meter.add(host_waiting=time.perf_counter() - began)

    def wait_for_collective(self, work: Any) -> None:
        """For gloo. Python handles a signal only between two calls of C++."""
        while True:
            try:
                work.wait(_SIGNAL_CHECK)
                return
            except RuntimeError:
                if work.is_completed():
                    work.wait()
                    return

    def wait_for_message(self, work: Any) -> None:
        """For gloo, which closes the connection if such a wait times out. So another thread waits."""
        if threading.current_thread() is not threading.main_thread():
            work.wait()
            return
        if self._waiter is None:
            self._waiter = ThreadPoolExecutor(1, "seqplan-messages")
            with gloo_batch_scheduling():
                self._waiter.submit(int).result()  # The first task starts the thread.
        self._waiter.submit(work.wait).result()

    def posted(self) -> Failure | None:
        """The first note that a member has left in the store."""
        with suppress(RuntimeError):  # The store may have died with its rank.
            if store().check([self._key("failure")]):
                return Failure(**json.loads(store().get(self._key("failure"))))
        return None

    def post_failure(self, failure: Failure, own_text: str) -> None:
        """Leave the note, and say how far this rank had come. own_text: that of this rank's own error."""
        # What torch has queued on a device is not counted. Only equal errors show that the ranks stopped together.
        uncounted = own_text.removeprefix(f"Rank {dist.get_rank()} raised ") * self._torch_uses_device
        progress = f"{self.calls} {uncounted}" if not self.pending else f"rank {self.index} is in a transfer"
        with suppress(RuntimeError):
            store().compare_set(self._key("failure"), "", json.dumps(asdict(failure)))
            store().set(self._key("progress", self.index), progress)

    def settle(self, failure: Failure, since: float) -> None:
        """After `post_failure`: keep the group if all members have stopped at one point, or else close it."""
        keys, verdict = [self._key("progress", index) for index in range(self.size)], b"close"
        deadline = since + (DEVICE_GRACE_SECONDS if self._uses_device else GRACE_SECONDS)
        with suppress(RuntimeError):
            if not failure.lost and not self.pending:
                _poll(lambda: store().check(keys) or store().check([self._key("verdict")]), deadline)
            alike = not failure.lost and store().check(keys) and len({store().get(key) for key in keys}) == 1
            verdict = store().compare_set(self._key("verdict"), "", "keep" if alike else "close")
        if verdict == b"keep":
            self._epoch += 1
        else:
            self._close(failure)

    def reopen(self, step: str) -> None:
        """Make the group anew if a failed step has closed it. Then it is collective over the members."""
        if (failure := self.closed_by) is None:
            return
        if failure.lost or self.domain is None or self.domain.steps:
            raise failure.error(step)
        assert self.handle is not None, "a lone rank closes nothing"
        assert self.timeout is not None, "only seqplan's own groups are closed"
        if self._uses_device:
            # No RuntimeError: a loop that skips failed batches must end here.
            raise ConnectionAbortedError(
                f"An earlier step failed with messages in the device's queue, so the job must restart. {failure.text}"
            )
        keys = {member: self._key("back", member) for member in self.members}
        store().set(keys[self.members[self.index]], "")
        if not _poll(lambda: store().check([*keys.values()]), time.monotonic() + self.timeout.total_seconds()):
            lost = [member for member, key in keys.items() if not store().check([key])]
            self.closed_by = replace(failure, lost=lost, text=f"No sign of life after a failed step. {failure.text}")
            raise self.closed_by.error(step)
        self.handle = new_group_of_members(self.members, self.timeout, replacing=self.handle)
        self.closed_by, self.calls, self.pending, self._epoch = None, 0, 0, self._epoch + 1

    def detached(self: Own) -> Own:
        """The same group for a background thread, which must not open it again, nor close the others."""
        self.reopen("average gradients")
        return replace(self, domain=None, meter=Meter())

    @property
    def _torch_uses_device(self) -> bool:
        return self.shared and set(backends_of(self.handle).values()) != {"gloo"}

    @property
    def _uses_device(self) -> bool:
        return self.on_device or self._torch_uses_device

    def _key(self, *parts: object) -> str:
        assert self.handle is not None, "a lone rank has nobody to tell"
        return "/".join(map(str, ("seqplan", self.members[0], self.handle.group_name, self._epoch, *parts)))

    def _fail(self, failure: Failure) -> None:
        if self.closed_by is _UNKNOWN:
            self.closed_by = None
        if self.domain is not None:
            self.domain.give_up(failure)
        elif self.timeout is not None:
            self.post_failure(failure, failure.text)
            self.settle(failure, time.monotonic())

    def _find_lost(self, peers: Iterable[int], error: Exception) -> Failure:
        """A roll call: whoever sees the transfer fail says so, and closes the group, so that the others see it too."""
        others, lost = self.peers, sorted(set(peers))

        def absent(ranks: list[int]) -> list[int]:
            return [rank for rank in ranks if not store().check([self._key("alive", rank)])]

        with suppress(RuntimeError):
            store().set(self._key("alive", self.members[self.index]), "")
            if len(lost) > 1 or not absent(lost):
                if self.timeout is not None:
                    self._close(_UNKNOWN)
                _poll(lambda: len(absent(others)) <= 1 or self.posted() is not None, time.monotonic() + GRACE_SECONDS)
            if (failure := self.posted()) is not None:
                return failure
            lost = absent(lost) or absent(others) or lost
        return Failure(str(error), lost=lost)

    def _close(self, failure: Failure) -> None:
        """gloo has no abort. But when a receive times out, it closes all connections of the group."""
        self.closed_by = failure
        if self.handle is not None and backends_of(self.handle).get("cpu") == "gloo":
            for member in self.peers:
                with suppress(RuntimeError):
                    work: Any = dist.irecv(torch.empty(1, device="cpu"), member, self.handle, _UNUSED_TAG)
                    work.wait(timedelta(milliseconds=1))


_UNKNOWN = Failure("A rank was lost.")


class Recovering(Protocol):
    def after_failure(self, *, in_backward: bool) -> None: ...


class FailureDomain:
    """The groups that seqplan has made for the ranks of one model, or of one pipeline stage.

    steps: how many forwards and backwards are running. No group is opened again inside one.
    given_up: the groups that have heard of the latest failure. models: told when a failed step has been left.
    """

    def __init__(self) -> None:
        self.steps = 0
        self.meter = Meter()
        self.given_up: set[Connection] = set()
        self.models: WeakSet[Recovering] = WeakSet()
        self._within_replica: dict[Connection, bool] = {}

    def add(self, connection: Connection, *, within_replica: bool) -> None:
        connection.meter = self.meter
        if connection.size > 1:
            connection.domain, self._within_replica[connection] = self, within_replica

    def reopen(self, step: str, *, with_replicas: bool) -> None:
        """Call this before a step. torch's own calls of a group cannot open it."""
        self.given_up.clear()
        for connection in self._groups(with_replicas):
            connection.reopen(step)

    def attempt(self, step: str, handle: dist.ProcessGroup, call: Callable[[], Any]) -> Any:
        """`Connection.attempt`, for a call that torch makes of one of the groups."""
        found = next((each for each in self._within_replica if each.handle is handle), None)
        return call() if found is None else found.attempt(step, found.peers, call)

    def give_up(self, failure: Failure) -> Failure:
        """End the step on all ranks. Returns the first cause, which may be another rank's."""
        own = failure
        earlier = [each.closed_by or each.posted() for each in self._groups(failure.with_replicas)]
        failure = max((*filter(None, earlier), failure), key=lambda each: bool(each.lost))
        groups = [x for x in self._groups(failure.with_replicas) if not x.closed_by and x not in self.given_up]
        self.given_up.update(groups)
        since = time.monotonic()
        for connection in groups:
            connection.post_failure(failure, own.text)
        for connection in groups:
            connection.settle(failure, since)
        return failure

    def _groups(self, with_replicas: bool) -> list[Connection]:
        return [connection for connection, within in self._within_replica.items() if within or with_replicas]


def _poll(condition: Callable[[], bool], deadline: float) -> bool:
    pause = 0.001
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause := min(2 * pause, 0.1))
    return True
