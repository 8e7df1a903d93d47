"""Jobs on a Dask cluster. Dask is optional, so it is imported only where a cluster is in use."""

import contextlib
import itertools
import pickle
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor
from typing import Any

import joblib

from itgen.errors import InputError

_SECONDS_TO_CONNECT = 10


class ClusterError(BrokenExecutor):
    """The cluster could not run a job at all."""


@contextlib.contextmanager
def connected(address: str) -> Iterator[None]:
    """Studies inside this block run on the cluster whose scheduler listens at `address`."""
    try:
        from distributed import Client
    except ImportError:
        raise InputError("--dask needs Dask: pip install 'dask[distributed]'") from None
    try:
        client = Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"no Dask scheduler answers at {address!r}; start one with `dask scheduler`, and give "
            f"the address that it prints ({error})"
        ) from None
    with client, joblib.parallel_config(backend="dask", client=client):
        yield


def active_client() -> Any:
    """The client of `joblib.parallel_config(backend="dask")`; None outside such a block."""
    backend = joblib.parallel.get_active_backend()[0]
    return backend.client if type(backend).__name__ == "DaskDistributedBackend" else None


def on_cluster(client: Any, calls: Iterable[Callable[[], Any]], most: int | None) -> Iterator[Any]:
    """The calls' results as they arrive, with at `most` so many under way.

    joblib's own backend would wait for ever for a job whose worker died, and would leave the queued
    jobs running after a stop.
    """
    import cloudpickle
    from distributed import as_completed

    if not client.nthreads():  # A cluster that scales itself gets them once it has jobs.
        print("The Dask cluster has no workers yet; the runs wait for one.", file=sys.stderr)
    remaining, arriving, under_way = iter(calls), as_completed(loop=client.loop), set[Any]()
    try:
        while True:
            # Each job holds its rows, so only enough are sent to keep the workers busy.
            room = (most or 2 * max(1, sum(client.nthreads().values()))) - len(under_way)
            for call in itertools.islice(remaining, max(0, room)):
                # As bytes, which only the worker opens: the scheduler then need not import torch.
                future = client.submit(_run, cloudpickle.dumps(call), key=f"itgen-{uuid.uuid4()}")
                under_way.add(future)
                arriving.add(future)
            if not under_way:
                return
            under_way.remove(future := next(arriving))
            yield future.result()
    except Exception as error:
        raise ClusterError(f"{type(error).__name__}: {error}") from error
    finally:
        with contextlib.suppress(Exception):  # The scheduler may be gone.
            client.cancel(list(under_way))


def _run(call: bytes) -> Any:
    return pickle.loads(call)()
