"""The order of a group's CPU collectives, which must be the same on all ranks even if callbacks start some of them.

When a callback runs depends on timing, so with a plain one-worker executor the ranks would add up different tensors.
Here, attaching a callback reserves a position in the group's queue, and the collectives that the callback starts are
inserted there. The resulting order is the one that the program would have if every collective finished at once.
"""

import concurrent.futures
import contextvars
import threading
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

# For each group's schedule, the reservation of the running callback. A nested callback inherits the outer one's.
_reservations: contextvars.ContextVar[dict["Schedule", object]] = contextvars.ContextVar("reservations")


class Schedule:
    """One group's queue, and the thread that runs its collectives. That thread never runs a user's callback."""

    def __init__(self) -> None:
        # A collective is a (job, future) tuple. Any other entry is a reservation, and blocks the entries after it.
        self._queue: list[Any] = []
        self._changed = threading.Condition()
        self._worker = concurrent.futures.ThreadPoolExecutor(1, "mxquant.comm")

    def submit(self, job: Callable[[float, bool], None], timeout: float) -> concurrent.futures.Future[None]:
        """Queue `job(deadline, blocked)`. `blocked` is True if an earlier callback ran past the deadline."""
        future: concurrent.futures.Future[None] = concurrent.futures.Future()
        with self._changed:
            self._worker.submit(self._run_next, timeout)
            self._insert((job, future))
        return future

    def reserve(self, callback: Callable[[], Any]) -> Callable[[], Any]:
        """Reserve a position for the collectives that `callback` starts. Returns a wrapper that then releases it."""
        reservation = object()
        self._insert(reservation)

        def run() -> Any:
            _reservations.set({**_reservations.get({}), self: reservation})  # `completer` gave it its own context.
            try:
                return callback()
            finally:
                with self._changed:
                    self._queue = [entry for entry in self._queue if entry is not reservation]
                    self._changed.notify()

        return run

    def _insert(self, entry: object) -> None:
        with self._changed:
            reservation = _reservations.get({}).get(self)
            inside_callback = reservation is not None and reservation in self._queue
            self._queue.insert(self._queue.index(reservation) if inside_callback else len(self._queue), entry)
            self._changed.notify()

    def _run_next(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        with self._changed:
            blocked = not self._changed.wait_for(lambda: isinstance(self._queue[0], tuple), timeout)
            if blocked:
                self._queue = [entry for entry in self._queue if isinstance(entry, tuple)]
            job, future = self._queue.pop(0)
        try:
            job(deadline, blocked)
        except BaseException as error:
            future.set_exception(error)
        else:
            future.set_result(None)


class OrderedFuture(torch.futures.Future):
    """A future whose callbacks each reserve a position in a schedule. Each runs on its own thread, so it may block."""

    def __init__(self, schedule: Schedule, job: concurrent.futures.Future[None] | None = None) -> None:
        super().__init__()
        self._schedule, self._job = schedule, job

    def done(self) -> bool:
        """True as soon as the collective has finished, even if another thread has yet to store the result."""
        return super().done() or (self._job is not None and self._job.done())

    def value(self) -> Any:
        """The result. It waits, because `done()` can be True just before the result is stored."""
        return self.wait()

    def then(self, callback: Callable[[Any], Any]) -> "OrderedFuture":
        """Return a future of `callback(self)`, which runs once this one is done; at once if it is already."""
        result, run = OrderedFuture(self._schedule), partial(callback, self)
        if self.done():
            result.complete(run)
        else:
            super().add_done_callback(result.completer(self._schedule.reserve(run)))
        return result

    def add_done_callback(self, callback: Callable[[Any], None]) -> None:
        """Like `then`, but an error in `callback` is only logged."""
        torch.futures.Future.add_done_callback(self.then(callback), lambda done: done.value())

    def complete(self, compute: Callable[[], Any]) -> None:
        """Take the result of `compute`. Its error becomes a RuntimeError, as in torch's `then`."""
        try:
            value = compute()
        except BaseException as cause:  # Even after SystemExit, the future's waiters must wake.
            error = RuntimeError(f"{type(cause).__name__}: {cause}")
            error.__cause__ = cause
            self.set_exception(error)
        else:
            self.set_result(value)

    def completer(self, compute: Callable[[], Any]) -> Callable[[Any], None]:
        """A done-callback that runs `complete` on a new thread, in the present context."""
        context = contextvars.copy_context()
        thread = threading.Thread(target=context.run, args=(self.complete, compute), name="mxquant.comm callback")
        return lambda _: thread.start()
