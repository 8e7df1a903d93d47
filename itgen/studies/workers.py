"""Many independent jobs on joblib or Dask: alike on any workers, and stopped by a signal."""

import contextlib
import functools
import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from types import FrameType
from typing import Any

import joblib
import numpy as np
import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn
from threadpoolctl import ThreadpoolController

from itgen.config.limits import lacks_memory
from itgen.config.schema import TrainerConfig
from itgen.core.streams import stream_seed
from itgen.core.torch_streams import seeded_torch
from itgen.errors import InputError
from itgen.runs.signals import SignalFlag, StoppedError
from itgen.studies import cluster

# Starting a worker takes some seconds of imports, which a short study would not win back.
_SECONDS_WORTH_WORKERS = 20.0
# Generators and thread counts are global, so the threads of one process must take turns.
_ONE_JOB_AT_A_TIME = threading.RLock()

# A job takes the name of its device.
Job = Callable[[str], Any]


class RunsFailedError(ChildProcessError):
    """Some runs of a study failed, so that it has no result.

    Args:
        message: how many failed, and why the first one did.
        failures: the traceback of each, by the run's name. It is kept as an attribute.

    Examples:
        >>> def train(inputs, targets, seed):
        ...     raise ValueError("diverged")
        >>> try:
        ...     itgen.studies.measure_gap(train, np.eye(100), np.arange(100) % 2)
        ... except itgen.studies.RunsFailedError as error:
        ...     print(all("diverged" in text for text in error.failures.values()))
        True
    """

    def __init__(self, message: str, failures: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.failures = failures or {}


@dataclass(frozen=True)
class Failure:
    summary: str
    traceback: str


class _Interrupter(SignalFlag):
    """Unfinished jobs are given up at once: a job may take longer than a scheduler waits."""

    def _note(self, number: int, frame: FrameType | None) -> None:
        if not self.received:
            self.received = number
            raise KeyboardInterrupt


def devices_and_workers(config: TrainerConfig, workers: int | None) -> tuple[list[str], int | None]:
    """What the `trainer` section means for a study: each run has one device to itself."""
    from itgen.runs.launch import accelerator

    if config.num_nodes > 1:
        raise InputError(
            "a study does not read trainer.num_nodes; to reach other machines, start a Dask "
            "cluster, and give the address of its scheduler as --dask"
        )
    if accelerator(config) == "cpu":
        return ["cpu"], workers or (config.devices if config.devices > 1 else None)
    return [f"cuda:{index}" for index in range(config.devices)], workers or config.devices


@functools.lru_cache(maxsize=1)
def _thread_pools(modules: int) -> ThreadpoolController:
    """Finding the pools takes as long as a small run, and only an import can add one."""
    return ThreadpoolController()


@contextlib.contextmanager
def isolated(seed: int, device: str) -> Iterator[None]:
    """One thread, and global generators that follow from `seed`; all as before afterwards."""
    place, cudnn = torch.device(device), torch.backends.cudnn
    if place.type == "cuda":
        torch.cuda.init()
    with _ONE_JOB_AT_A_TIME, contextlib.ExitStack() as stack:
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())  # noqa: NPY002
        stack.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        stack.enter_context(_thread_pools(len(sys.modules)).limit(limits=1))
        stack.enter_context(seeded_torch(seed, "global torch", device=place))
        torch.set_num_threads(1)
        cudnn.deterministic = True
        random.seed(stream_seed(seed, "global python"))
        np.random.seed(stream_seed(seed, "global numpy", bits=32))  # noqa: NPY002
        yield


def _attempt(index: int, job: Job, devices: Sequence[str], parent: int) -> tuple[int, Any]:
    turn = index
    if os.getpid() != parent and threading.current_thread() is threading.main_thread():
        # Ctrl-C reaches every process of the terminal, and the parent does the stopping.
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        # Workers are numbered in a row, so each keeps one device and the load stays even.
        number = multiprocessing.current_process().name.rpartition("-")[2]
        turn = int(number) if number.isdecimal() else index
    try:
        return index, job(devices[turn % len(devices)])
    except StoppedError:
        raise
    except (Exception, SystemExit) as error:
        text = " ".join(str(error).split())[:400]
        summary = text if isinstance(error, InputError) else f"{type(error).__name__}: {text}"
        summary = f"not enough memory ({summary})" if lacks_memory(error) else summary
        return index, Failure(summary, traceback.format_exc())


def _in_parallel(calls: Iterable[Any], workers: int) -> Iterator[tuple[int, Any]]:
    try:
        parallel = joblib.Parallel(workers, return_as="generator_unordered", batch_size=1)
    except ValueError:
        # Some backends, such as Ray's, return only whole lists.
        remaining = iter(calls)
        with joblib.Parallel(workers, batch_size=1) as parallel:
            size = 2 * joblib.effective_n_jobs(workers)
            while chunk := [call for _, call in zip(range(size), remaining, strict=False)]:
                yield from parallel(chunk)
    else:
        yield from parallel(calls)


def _outcomes(
    make_job: Callable[[int], Job], count: int, devices: Sequence[str], workers: int | None
) -> Generator[tuple[int, Any], None, None]:
    parent, done, started = os.getpid(), 0, time.monotonic()
    if (client := cluster.active_client()) is not None:
        sent = (functools.partial(_attempt, k, make_job(k), devices, parent) for k in range(count))
        yield from cluster.on_cluster(client, sent, workers)
        return
    while done < count and workers in (None, 1):
        yield _attempt(done, make_job(done), devices, parent)
        done += 1
        # The first job pays for imports, so it counts only if it was long.
        each = (time.monotonic() - started) / done
        slow = (done > 2 or each > 5) and each * (count - done) > _SECONDS_WORTH_WORKERS
        if workers is None and slow:
            workers = len(devices) if len(devices) > 1 else joblib.cpu_count()
    if done < count and workers is not None:
        attempt = joblib.delayed(_attempt)
        calls = (attempt(index, make_job(index), devices, parent) for index in range(done, count))
        yield from _in_parallel(calls, min(workers, count - done))


def run_jobs(
    make_job: Callable[[int], Job],
    receive: Callable[[int, Any], bool],
    *,
    count: int,
    finished: int,
    devices: Sequence[str],
    workers: int | None,
    label: str | None,
) -> None:
    """Run `count` jobs, and hand each result or `Failure` to `receive` as it arrives.

    Args:
        receive: called in this process; it returns whether to go on.
        finished: the jobs of earlier calls, for the progress bar.
        workers: None decides by the time that the first jobs take, or takes a whole cluster.
        label: of the progress bar; None shows none.
    """
    columns = (BarColumn(bar_width=24), MofNCompleteColumn())
    bar = Progress(
        "{task.description}",
        *columns,
        TimeRemainingColumn(elapsed_when_finished=True, compact=True),
        console=Console(stderr=True, quiet=label is None),
        disable=label is None,
        redirect_stdout=False,
    )
    total, flag = finished + count, _Interrupter()
    task = bar.add_task(label or "", total=total, completed=finished)
    outcomes = _outcomes(make_job, count, devices, workers)
    try:
        flag.install()
        with bar:
            for index, outcome in outcomes:
                go_on = receive(index, outcome)
                finished += not isinstance(outcome, Failure)
                bar.advance(task)
                if flag.received:
                    raise KeyboardInterrupt
                if not go_on:
                    break
    except (KeyboardInterrupt, StoppedError) as stop:
        number = flag.received or getattr(stop, "signal_number", signal.SIGINT)
        raise StoppedError(
            f"stopped with {finished:,} of {total:,} runs finished", number
        ) from None
    except cluster.ClusterError as error:
        raise RunsFailedError(
            f"the Dask cluster failed with {finished:,} of {total:,} runs finished; each worker "
            f"needs enough memory, and the same itgen and code as this process ({error})"
        ) from error
    except BrokenExecutor as error:
        raise RunsFailedError(
            f"a worker died with {finished:,} of {total:,} runs finished, perhaps for lack of "
            f"memory ({type(error).__name__}); try fewer workers"
        ) from error
    finally:
        flag.remove()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", module="joblib")
            outcomes.close()
