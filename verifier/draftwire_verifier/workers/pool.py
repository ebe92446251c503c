"""Runs jobs in workers so that a cheap one never waits for a costly one.

A job starts in the first of three lanes, and moves to the next whenever it has used the CPU time of its own. If the
next lane is full, the job is killed, and starts again when its turn comes.
"""

import asyncio
import contextlib
import heapq
import itertools
import math
from collections import Counter
from collections.abc import AsyncIterator, Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Concatenate, ParamSpec, TypeVar

from draftwire_verifier.workers.child import WorkerContext
from draftwire_verifier.workers.handle import ForkServer, Worker

P = ParamSpec("P")
T = TypeVar("T")

_BASE_SECONDS, _SECONDS_PER_BYTE = 0.02, 3e-6  # several times what an ordinary request of that size takes
_MAX_QUICK_SECONDS = 0.5
_MAX_QUICK_BYTES = 512 << 10
_MEDIUM_SECONDS = 1.5
_LANE_WIDTHS = (2, 1, 1)


class Lane:
    """A semaphore that admits the waiter with the lowest priority first."""

    def __init__(self, width: int) -> None:
        self._free = width
        self._waiting: list[tuple[Any, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()

    @property
    def is_full(self) -> bool:
        return not self._free

    @contextlib.asynccontextmanager
    async def enter(self, priority: Any) -> AsyncIterator[None]:
        if self._free:
            self._free -= 1
        else:
            turn = asyncio.get_running_loop().create_future()
            heapq.heappush(self._waiting, (priority, next(self._numbers), turn))
            try:
                await turn
            except asyncio.CancelledError:
                if not turn.cancelled():  # its turn had just come
                    self._pass_on()
                raise
        try:
            yield
        finally:
            self._pass_on()

    def _pass_on(self) -> None:
        while self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).done():
                turn.set_result(None)
                return
        self._free += 1


class WorkerPool:
    def __init__(self, server: ForkServer) -> None:
        self._server = server
        self._lanes = [Lane(width) for width in _LANE_WIDTHS]
        self._threads = ThreadPoolExecutor(2 * sum(_LANE_WIDTHS), "worker")
        self._idle = [server.fork()]
        self._jobs_by_caller: Counter[Hashable] = Counter()

    async def run(
        self,
        size: int,
        caller: Hashable,
        job: Callable[Concatenate[WorkerContext, P], T],
        *arguments: P.args,
        **_: P.kwargs,
    ) -> T:
        """Run a job whose input has `size` bytes. Callers with few jobs go first, and then small jobs."""
        self._jobs_by_caller[caller] += 1
        try:
            result: T = await self._run(size, caller, job, arguments)
            return result
        finally:
            self._jobs_by_caller[caller] -= 1

    async def _run(self, size: int, caller: Hashable, job: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        quick_seconds = min(_BASE_SECONDS + size * _SECONDS_PER_BYTE, _MAX_QUICK_SECONDS)
        steps = [*zip(self._lanes, (quick_seconds, _MEDIUM_SECONDS, math.inf), strict=True)]
        worker: Worker | None = None
        try:
            for lane, cpu_seconds in steps[size > _MAX_QUICK_BYTES :]:
                if worker and lane.is_full:
                    worker.kill()
                    worker = None
                is_quick = lane is self._lanes[0]
                async with lane.enter((self._jobs_by_caller[caller] > max(_LANE_WIDTHS), size)):
                    is_started = worker is not None
                    worker = worker or await self._take_worker(is_quick)
                    if not is_quick:
                        worker.lower_priority()
                    message = () if is_started else (job, *arguments)
                    if await self._on_thread(_start_and_wait, worker, message, cpu_seconds):
                        finished = worker
                        if is_quick:  # a worker that ran for longer may have grown, and is not used again
                            self._idle.append(worker)
                            worker = None
                        return finished.result()
        finally:
            if worker:
                worker.kill()

    async def _take_worker(self, is_quick: bool) -> Worker:
        while is_quick and self._idle:
            if (worker := self._idle.pop()).is_alive:
                return worker
        return await self._on_thread(self._server.fork)

    async def _on_thread(self, function: Callable[..., T], *arguments: object) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, function, *arguments)

    def close(self) -> None:
        for worker in self._idle:
            worker.kill()
        self._server.close()
        self._threads.shutdown(wait=False)


def _start_and_wait(worker: Worker, message: tuple[Any, ...], cpu_seconds: float) -> bool:
    if message:
        worker.start(*message)
    return worker.wait(cpu_seconds)
