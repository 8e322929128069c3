import json
import os
import uuid
from pathlib import Path

import joblib
import pytest
from PIL import Image

from facewarp import InputError, WorkerError, parallel
from facewarp.evaluation import evaluate

dask = pytest.importorskip("dask")
distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        # Or the cluster gives up on a killed worker that is slow to restart, as on a busy machine.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(**options, silence_logs=50) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_a_killed_worker_changes_no_answer_and_each_worker_gets_the_shared_object_once(client, tmp_path):
    class Shared:
        def __init__(self):
            self.offset = 1000

        def __setstate__(self, state):
            self.__dict__ = state
            (tmp_path / f"arrived-{os.getpid()}-{uuid.uuid4().hex}").touch()

    def work(shared, item):
        if item == 70 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os._exit(9)
        if item == 5:
            raise InputError("five")
        return shared.offset + item, os.getpid(), parallel.get_thread_budget()

    with joblib.parallel_config(backend="dask"):
        results = list(parallel.map_items(work, range(150), shared=Shared(), n_jobs=1))
    assert (tmp_path / "killed").exists()
    assert isinstance(results.pop(5), InputError)
    answers, workers, threads = zip(*results, strict=True)
    assert list(answers) == [1000 + item for item in range(150) if item != 5]
    assert set(threads) == {1} and len(set(workers)) >= 2 and os.getpid() not in workers
    client.wait_for_workers(2, timeout=120)
    arrivals = [int(path.name.split("-")[1]) for path in tmp_path.glob("arrived-*")]
    assert all(arrivals.count(worker) == 1 for worker in workers)
    plugins = client.run(lambda dask_worker: list(dask_worker.plugins))
    assert not [name for names in plugins.values() for name in names if name.startswith("facewarp")]


def test_an_item_that_dask_gives_up_on_is_an_error_not_a_hang(client, monkeypatch):
    monkeypatch.setattr(client.cluster.scheduler, "allowed_failures", 0)
    with joblib.parallel_config(backend="dask"), pytest.raises(WorkerError):
        list(parallel.map_items(lambda item: item or os._exit(9), [1, 0]))
    client.wait_for_workers(2, timeout=120)


def test_items_arrive_as_they_are(client):
    items = [(len, "abc"), {"a": [Path("b")]}, None]
    with joblib.parallel_config(backend="dask"):
        assert list(parallel.map_items(repr, items)) == list(map(repr, items))


def test_the_command_gives_the_local_answers(client, crops_task, command):
    def figures(*more):
        status, output, _ = command(crops_task, "--crops", "--json", *more)
        assert status == 0
        return json.loads(output)["methods"]["default"]["rates"]

    with distributed.get_task_stream(client) as stream:
        assert figures("--scheduler", client.scheduler.address) == figures()
    assert len(stream.data) == 16  # the references are loaded and described, and each probe is one task


def test_a_gallery_gives_the_local_answers(client, portrait, tmp_path):
    for angle in 3, 6:
        Image.open(portrait).rotate(angle).save(tmp_path / f"{angle}.jpg")
    (tmp_path / "task.csv").write_text(f"file,person,role\n{portrait},A,gallery\n3.jpg,A,probe\n6.jpg,A,probe")
    with parallel.use_cluster(client.scheduler.address):
        remote = evaluate(tmp_path / "task.csv")["default"].trials
    assert len(remote) == 2 and remote == evaluate(tmp_path / "task.csv")["default"].trials


def test_a_malformed_address_is_named(crops_task, command):
    status, _, message = command(crops_task, "--crops", "--scheduler", "nothing://")
    assert status == 2 and "nothing://" in message
