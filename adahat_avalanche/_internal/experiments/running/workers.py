"""Where a sweep's runs are made: in this process, in local processes, or on a Dask cluster.

Each of the three functions takes calls by key, and yields every key with the call's result or its error.
"""

import pickle
import threading
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, wait
from functools import partial
from typing import Any

import loky

from adahat_avalanche._internal.experiments import own_code
from adahat_avalanche._internal.experiments.running.resources import mute_echoes_of_a_full_disk
from adahat_avalanche._internal.experiments.running.training import cpu_threads

Calls = Mapping[int, Callable[[], Any]]
Outcomes = Iterator[tuple[int, Any]]

_THREAD_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

# The threads of a Dask worker share the global random generators, so two runs must not overlap there.
_one_run_at_a_time = threading.Lock()


def in_this_process(calls: Calls, threads: int) -> Outcomes:
    for key, call in calls.items():
        yield key, _outcome(partial(_with_threads, call, threads))


def in_local_processes(calls: Calls, threads: int, processes: int) -> Outcomes:
    # A pool fails all its work when one of its processes dies, so each process is a pool of its own.
    new_worker = partial(
        loky.ProcessPoolExecutor,
        max_workers=1,
        timeout=10,  # An idle worker ends by itself, even if this process is killed.
        env=dict.fromkeys(_THREAD_VARIABLES, str(threads)),
    )
    workers = [new_worker() for _ in range(processes)]
    waiting, idle = list(calls), list(range(processes))
    running: dict[Any, tuple[int, int]] = {}
    try:
        while waiting or running:
            while waiting and idle:
                key, place = waiting.pop(0), idle.pop()
                running[workers[place].submit(_in_own_process, calls[key], threads)] = key, place
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                key, place = running.pop(future)
                if isinstance(future.exception(), loky.BrokenProcessPool):
                    workers[place] = new_worker()
                idle.append(place)
                yield key, _outcome(future.result)
    finally:
        for worker in workers:
            worker.shutdown(kill_workers=True)


def on_dask(calls: Calls, threads: int, scheduler: str) -> Outcomes:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise ModuleNotFoundError("A scheduler needs Dask: pip install 'adahat-avalanche[dask]'.") from error
    with Client(scheduler, set_as_default=False) as client:
        keys = {
            client.submit(_unpickled, own_code.pickled(call), threads, pure=False): key
            for key, call in calls.items()
        }
        for future in as_completed(keys, loop=client.loop):
            yield keys[future], _outcome(future.result)
            future.release()  # Or the scheduler would train it again when its worker leaves.


def _in_own_process(call: Callable[[], Any], threads: int) -> Any:
    mute_echoes_of_a_full_disk()
    return _with_threads(call, threads)


def _unpickled(call: bytes, threads: int) -> Any:
    return _with_threads(pickle.loads(call), threads)


def _with_threads(call: Callable[[], Any], threads: int) -> Any:
    with _one_run_at_a_time, cpu_threads(threads):
        return call()


def _outcome(call: Callable[[], Any]) -> Any:
    try:
        return call()
    except Exception as error:
        return error
