"""How a collective's transfers run, so that they are asynchronous and all ranks see them in the same order.

An all-reduce computes between two transfers. On a GPU both are queued at once, in program order. On a CPU the second
starts later, from another thread. If it were a backend collective, it could overtake one of the program's own
collectives on some ranks only. So CPU tensors use tagged sends and receives, which never match a backend collective.
"""

import concurrent.futures
import contextlib
import time
import weakref
import zlib
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from mxquant._torch_private import cpu_timeout
from mxquant.comm._schedule import OrderedFuture, Schedule

_TAG = int.from_bytes(b"MXQ\0", "big")
_side_stream = cache(torch.cuda.Stream)  # one for each device
_schedules: weakref.WeakKeyDictionary[dist.ProcessGroup, Schedule] = weakref.WeakKeyDictionary()

# Waits for a transfer, and returns the received tensor.
Pending = Callable[[], Tensor]
# The body of a collective: it encodes, transfers and decodes.
Job = Callable[[], None]


class Work(dist.Work):
    """The handle of an asynchronous collective. It has a `schedule` on a CPU, and may have a `stream` on a GPU."""

    def __init__(
        self,
        job: concurrent.futures.Future[None],
        output: Tensor,
        stream: torch.cuda.Stream | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        super().__init__()
        self._job, self._output, self._schedule = job, output, schedule
        self._event = None if stream is None else stream.record_event()

    def is_completed(self) -> bool:
        return self._job.done() and (self._event is None or self._event.query())

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        return self._job.exception() if self._job.done() else None

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        """Wait for the result, or on a GPU make the current stream wait. A zero timeout leaves it to the group's."""
        if not concurrent.futures.wait([self._job], timeout.total_seconds() if timeout else None).done:
            raise RuntimeError(f"the collective did not finish within {timeout}")
        self._job.result()
        if self._event is not None:
            torch.cuda.current_stream(self._output.device).wait_event(self._event)
        return True

    def result(self) -> list[Tensor]:
        self.wait()
        return [self._output]

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        """A future that holds a list of the output. Its callbacks may start and wait for other collectives."""
        if self._schedule is None:
            return self._plain_future()
        future = OrderedFuture(self._schedule, self._job)
        self._job.add_done_callback(future.completer(self.result))
        return future

    def _plain_future(self) -> torch.futures.Future[list[Tensor]]:
        """A future whose callbacks must not block, since they run on the thread that finishes the collective."""
        devices: Any = None if self._event is None else [self._output.device]
        done: torch.futures.Future[Any] = torch.futures.Future(devices=devices)
        # DDP's C++ code sees a failure only if a callback raises. It would not see one from set_exception.
        future = done.then(lambda _: self.result())
        self._job.add_done_callback(lambda _: done.set_result(None))
        return future


class Channel:
    """Transfers GPU tensors with the backend's collectives, on the calling thread."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group, self.rank, self.size = group, dist.get_rank(group), dist.get_world_size(group)
        self._peers = [(self.rank + step) % self.size for step in range(1, self.size)]

    def all_to_all(self, data: Tensor, sent: list[int], received: list[int]) -> Pending:
        """Start to send pieces of `data`, of the lengths `sent`, and to receive pieces of the lengths `received`."""
        out = data.new_empty(sum(received))
        return partial(self._wait, [dist.all_to_all_single(out, data, received, sent, self.group, True)], out)

    def all_gather(self, data: Tensor) -> Pending:
        out = data.new_empty(self.size * len(data))
        gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor  # its name before torch 2.13
        return partial(self._wait, [gather(out, data, self.group, True)], out)

    def _wait(self, works: list[Any], out: Tensor) -> Tensor:
        for work in works:
            work.wait()
        return out

    def start(
        self, job: Job, tensors: Sequence[Tensor], name: str, sent: list[int], received: list[int], async_op: bool
    ) -> Work:
        """Start `job`, which uses `tensors` and writes the first. CPU ranks first compare the name and lengths."""
        output = tensors[0]
        stream = _side_stream(output.device) if async_op and output.is_cuda else None
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(output.device))
            for tensor in tensors:
                tensor.record_stream(stream)
        with contextlib.nullcontext() if stream is None else torch.cuda.stream(stream), torch.inference_mode():
            job()
        queued: concurrent.futures.Future[None] = concurrent.futures.Future()
        queued.set_result(None)
        return Work(queued, output, stream)


class CpuChannel(Channel):
    """Transfers CPU tensors with sends and receives, on the group's worker thread. Each collective gets a new one."""

    _deadline: float

    def _wait(self, works: list[Any], out: Tensor) -> Tensor:
        for work in works:  # torch treats a timeout of less than a millisecond as no timeout.
            work.wait(timedelta(seconds=max(self._deadline - time.monotonic(), 0.001)))
        return out

    def _exchange(self, pieces: Sequence[Tensor], received: list[int]) -> Pending:
        out = pieces[0].new_empty(sum(received))
        places = out.split(received)
        works = [dist.irecv(places[i], group=self.group, tag=_TAG, group_src=i) for i in self._peers if received[i]]
        works += [dist.isend(pieces[i], group=self.group, tag=_TAG, group_dst=i) for i in self._peers if len(pieces[i])]
        places[self.rank].copy_(pieces[self.rank])
        return partial(self._wait, works, out)

    def all_to_all(self, data: Tensor, sent: list[int], received: list[int]) -> Pending:
        return self._exchange(data.split(sent), received)

    def all_gather(self, data: Tensor) -> Pending:
        return self._exchange([data] * self.size, [len(data)] * self.size)

    @contextlib.contextmanager
    def _disconnecting_on_error(self) -> Iterator[None]:
        """Close this rank's connections after an error, so that the other ranks fail at once and do not time out."""
        try:
            yield
        except Exception:
            for peer in self._peers:
                # gloo closes the connections when a wait times out, and nobody sends with this tag.
                with contextlib.suppress(RuntimeError):
                    work: Any = dist.irecv(torch.empty(1, device="cpu"), group=self.group, tag=_TAG + 1, group_src=peer)
                    work.wait(timedelta(milliseconds=1))
            raise

    def _check_calls_match(self, call: str, sent: list[int], received: list[int]) -> None:
        """Raise on all ranks unless their calls match. gloo would abort on an oversized message."""
        mine = torch.tensor([zlib.crc32(call.encode()), *sent, *received], device="cpu")
        with self._disconnecting_on_error():
            calls, sends, receives = self.all_gather(mine)().view(self.size, -1).split([1, self.size, self.size], 1)
        if others := (calls.flatten() != mine[0]).nonzero().flatten().tolist():
            raise ValueError(
                f"rank {self.rank} called {call}, but ranks {others} differ in the collective, op, dtype or codec"
            )
        if mismatches := (sends != receives.T).nonzero().tolist():
            sender, receiver = mismatches[0]
            raise ValueError(
                f"the ranks' lengths do not match in {call}: rank {sender} has {sends[sender, receiver]} values for "
                f"rank {receiver}, which expects {receives[receiver, sender]}"
            )

    def start(
        self, job: Job, tensors: Sequence[Tensor], name: str, sent: list[int], received: list[int], async_op: bool
    ) -> Work:
        timeout = cpu_timeout(self.group).total_seconds()

        @torch.inference_mode()
        def checked(deadline: float, blocked: bool) -> None:
            self._deadline = deadline
            with self._disconnecting_on_error():
                if blocked:
                    raise RuntimeError(
                        f"{name} timed out after {timeout:g} s, waiting for a future's callback that was attached "
                        "before it started; a callback must not wait for a collective that comes later in the program"
                    )
            self._check_calls_match(name, sent, received)
            with self._disconnecting_on_error():
                job()

        schedule = _schedules.get(self.group) or _schedules.setdefault(self.group, Schedule())
        return Work(schedule.submit(checked, timeout), tensors[0], schedule=schedule)
