"""Studies on a Dask cluster, whose scheduler and worker are threads of this process."""

import sys
import threading

import joblib
import pytest
from distributed import Client, LocalCluster, get_worker

from itgen import InputError
from itgen.cli import main
from itgen.runs import RunFolder
from itgen.studies import RunsFailedError, cluster
from tests.studies.test_measure_gap import Tree, study

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def client():
    loopback = {"host": "127.0.0.1", "protocol": "tcp", "dashboard_address": "127.0.0.1:0"}
    options = {"n_workers": 1, "threads_per_worker": 2, "processes": False, "memory_limit": 0}
    options["scheduler_kwargs"] = {"dashboard": False}
    with LocalCluster(**loopback, **options) as local, Client(local, set_as_default=False) as own:
        yield own


def test_every_run_goes_to_the_cluster_and_gives_the_same(client):
    def on_a_worker(inputs, labels, seed):
        assert get_worker() and threading.current_thread() is not threading.main_thread()
        return Tree()(inputs, labels, seed)

    with joblib.parallel_config(backend="dask", client=client):
        found = study(on_a_worker)
    assert found.to_dict() == study(Tree()).to_dict()


@pytest.mark.parametrize(
    "words",
    [
        ["gap", "--gap.supersamples=2", "--gap.splits=2"],
        ["sweep", "--sweep.grid.seed=[0,1]"],
    ],
)
def test_the_commands_give_the_same_with_dask(client, words, tmp_path, monkeypatch):
    monkeypatch.setattr("itgen.report.write_report", lambda *_, **__: None)
    small = ["--data.name=breast-cancer", "--data.train_size=30", "--sgld.steps=2"]
    small += [f"--{words[0]}.workers=1", "--trainer.accelerator=cpu"]
    results, sent = [], []
    for name, more in (("here", []), ("there", [f"--dask={client.scheduler.address}"])):
        before = client.cluster.scheduler.n_tasks
        assert main([*words, *small, *more, f"--out={tmp_path / name}"]) == 0
        sent.append(client.cluster.scheduler.n_tasks - before)
        result = RunFolder(tmp_path / name).result()
        results.append([result.get(key) for key in ("bounds", "measured_gap", "runs")])
    assert results[0] == results[1]
    assert sent == [0, 4 if words[0] == "gap" else 2]


class Unreadable(Tree):
    def __reduce__(self):
        return __import__, ("a_module_that_the_worker_lacks",)


def test_a_job_that_the_cluster_cannot_run_ends_the_study(client):
    with (
        joblib.parallel_config(backend="dask", client=client),
        pytest.raises(RunsFailedError, match=r"Dask cluster failed with 0 of 6.*worker_lacks"),
    ):
        study(Unreadable())


def test_without_dask_the_option_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    with pytest.raises(InputError, match="pip install"), cluster.connected("tcp://127.0.0.1:1"):
        pass
