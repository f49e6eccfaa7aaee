"""Runs jobs on a few threads, with a bound on the memory that the running ones hold."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import TypeVar

T = TypeVar("T")


def run(jobs: Iterable[tuple[int, Callable[[], T]]], memory: int, threads: int) -> Iterator[T]:
    """Yields results as they come. Each job states its bytes; one that needs more than `memory` runs alone.

    After a failure, no further job starts, and none is still running when the error is raised.
    """
    running: dict[Future[T], int] = {}
    with ThreadPoolExecutor(threads, thread_name_prefix="jaxlayout-checkpoint") as pool:
        for cost, job in jobs:
            while running and (len(running) == threads or sum(running.values()) + cost > memory):
                yield from _finished(running)
            try:
                running[pool.submit(job)] = cost
            except RuntimeError:  # Python is exiting and lends no more threads, but a save must still finish.
                yield job()
        while running:
            yield from _finished(running)


def run_all(jobs: Iterable[tuple[int, Callable[[], object]]], memory: int, threads: int) -> None:
    for _ in run(jobs, memory, threads):
        pass


def _finished(running: dict[Future[T], int]) -> Iterator[T]:
    for future in wait(running, return_when=FIRST_COMPLETED).done:
        del running[future]
        yield future.result()
