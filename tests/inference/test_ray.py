"""Jobs on a real Ray, started on loopback, against the same jobs run locally.

Each job waits seconds for its workers to start, so a test here checks several things at once.
"""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job, RunConfig, run
from tests.helpers.jobs import COLOURS, folder, job, paint  # noqa: F401
from tests.helpers.tasks import PASSING, SHARES

ray = pytest.importorskip("ray", reason="needs the ray extra")
from layerbook.inference import cluster  # noqa: E402


@pytest.fixture(scope="module")
def address():
    """Of a Ray with two CPUs, and a GPU that exists only in its books."""
    with cluster.started(num_cpus=2, num_gpus=1, object_store_memory=2**28) as context:
        yield context.address_info["gcs_address"]


def watched(log, fatal_width=None):
    """A layer that logs each worker that loads it. The first to meet `fatal_width` is killed."""
    log, driver = os.path.abspath(log), os.getpid()

    class Watched(L.ActivationLayer):
        def __setstate__(self, state):
            super().__setstate__(state)
            resources = ray.get_runtime_context().get_assigned_resources()
            with open(log, "a") as file:
                print(json.dumps({"pid": os.getpid(), **resources}), file=file)

        def lower(self, scope, x):
            doomed = os.getpid() != driver and x.shape[-1] == fatal_width
            if doomed and not os.path.exists(f"{log}.killed"):
                Path(f"{log}.killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super().lower(scope, x)

    return Watched(mode="Tanh")


def loads(log):
    return [json.loads(line) for line in Path(log).read_text().splitlines()]


def written(name):
    return [path.read_bytes() for path in sorted(Path().glob(f"{name}*"))]


def layerbook(*arguments, **variables):
    command = [sys.executable, "-m", "layerbook", "run", *arguments]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


@pytest.mark.parametrize("inputs", ["in.txt", "photos"])
def test_texts_and_pictures_match_a_local_run(inputs, address):
    Path("in.txt").write_text("\n".join("good " * (i % 30 + 1) for i in range(2100)))
    settings = job(
        model=SHARES if inputs == "in.txt" else PASSING.replace(task="Segment"), inputs=inputs
    )
    contents = []
    for executor in "local", "ray":
        run(**settings, output="out/rows.csv", executor=executor, overwrite=True)
        contents.append({p: p.read_bytes() for p in Path("out").rglob("*") if p.is_file()})
        shutil.rmtree("out")
    assert contents[0] == contents[1] and len(contents[0]) == (2 if inputs == "in.txt" else 8)


def test_rows_match_though_a_worker_is_killed(address):
    """The softmax is over the batch, so its values are 1 only if workers run samples alone."""
    rng = np.random.default_rng(0)
    for name, shape in ("a", (61, 5)), ("b", (2, 7)), ("c", (40, 5)):
        np.save(f"{name}.npy", rng.standard_normal(shape, np.float32))
    Path("b-bad.npy").write_text("not an array")
    model = L.PipelineNetwork(layers=[watched("log", fatal_width=7), L.SoftmaxLayer(axis=0)])
    settings = job(model=model, inputs="*.npy", raw=True, batch_size=3)
    context = repr(ray.data.DataContext.get_current())

    report = run(**settings, output="ray.jsonl", executor="ray")
    assert report == run(**settings, output="local.jsonl")
    assert (report.done, report.failed) == (104, 1) and written("ray.") == written("local.")
    assert Path("log.killed").exists() and b"0." not in Path("ray.jsonl").read_bytes()
    workers = loads("log")  # two and a replacement, unless one was too late to get a task
    assert 2 <= len(workers) == len({worker.pop("pid") for worker in workers}) <= 3
    assert all(worker == {"CPU": 1} for worker in workers)
    assert ray.is_initialized() and repr(ray.data.DataContext.get_current()) == context


def test_features_are_written_as_they_come_and_resumed(address, monkeypatch):
    settings = job(model="model.json", features="pool", batch_size=2)
    run(**settings, output="local.npy")
    work = Job(**settings, output="ray.npy", executor="ray", workers=1)
    os.rename("model.json", "gone.json")  # workers never read it
    batches = work.batches()
    next(batches)
    assert len(np.load("ray.npy")) == 2
    with pytest.raises(lb.LayerbookError, match="another job is writing"):
        run(**job(output="ray.npy", overwrite=True))
    batches.close()

    settings |= {"model": "gone.json", "output": "ray.npy", "executor": "ray", "resume": True}
    report = run(**settings, workers=1)  # which needs the CPUs that the abandoned job had
    assert (report.kept, report.done, report.failed) == (2, 7, 1)
    assert written("ray.") == written("local.")
    paint("photos/1.png", 2)
    paint("photos/3.png")
    assert run(**settings, workers=1).kept == 5
    run(**settings | {"output": "local.npy", "executor": "local", "resume": False}, overwrite=True)
    assert written("ray.") == written("local.") and written(".ray.") == written(".local.")
    monkeypatch.delattr(cluster, "connected")
    assert run(**settings).kept == 7


def test_auto_takes_the_clusters_gpu(address, capfd):
    model = COLOURS.replace(layers=[*COLOURS.layers, watched("log")])
    rows = run(**job(model=model, device="auto", executor="ray")).rows
    local = run(**job(model=model, device="auto")).rows
    assert [vars(row) for row in rows] == [vars(row) for row in local]
    ((worker,), printed) = loads("log"), capfd.readouterr()
    assert (worker["CPU"], worker["GPU"]) == (2, 1)
    assert not printed.out and "INFO" not in printed.err


@pytest.mark.skipif(sys.platform != "linux", reason="needs a path that differs by process")
def test_a_file_that_workers_cannot_see_stops_the_job(address):
    with pytest.raises(lb.LayerbookError, match=r"cannot see /proc/self/cwd/photos/0\.png"):
        run(**job(inputs="/proc/self/cwd/photos", output="out.csv", executor="ray"))
    assert not os.path.exists("out.csv")


def test_the_command_joins_ray_address_and_reports_a_workers_error(address):
    variables = {"RAY_ADDRESS": address, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    flags = "--executor", "ray", "--device", "opencl:99", "-o", "out.csv"
    done = layerbook("model.json", "photos", *flags, **variables)
    assert (done.returncode, done.stdout) == (2, "") and not os.path.exists("out.csv")
    assert done.stderr.startswith("error: opencl:99 is not available")
    assert cluster.machines()[0]["CPU"] == 2


def test_the_command_starts_a_quiet_ray_of_its_own(command):
    Path("job.json").write_text(json.dumps(job(model="model.json", executor="ray", workers=1)))
    done = layerbook("job.json", RAY_ADDRESS="")
    assert (done.returncode, done.stdout) == command("run", "job.json", "--executor", "local")[:2]
    note, summary = done.stderr.splitlines()
    assert note.endswith("taken as logits")
    assert summary.startswith("6 results, 1 error") and summary.endswith("on reference")


def test_our_ray_is_on_loopback_and_reports_to_nobody(address):
    assert address.startswith("127.0.0.1:")
    assert "dashboard" not in ray._private.worker._global_node.all_processes
    assert not ray._common.usage.usage_lib.usage_stats_enabled()


# Without a cluster


BIG, SMALL, GPUS, HEAD = {"CPU": 8.0}, {"CPU": 2.0}, {"CPU": 12.0, "GPU": 4.0}, {"GPU": 1.0}


@pytest.mark.parametrize(
    ("machines", "settings", "expected"),
    [
        ([{"CPU": 1.0}], {"workers": 4, "threads": 4}, (1, "cpu", 1, 0)),
        ([HEAD, BIG, SMALL], {}, (10, "cpu", 1, 0)),
        ([BIG, SMALL], {"threads": 3}, (2, "cpu", 3, 0)),
        ([BIG, SMALL], {"workers": 3}, (3, "cpu", 2, 0)),
        ([BIG, SMALL], {"workers": 1}, (1, "cpu", 8, 0)),
        ([BIG] * 5, {}, (20, "cpu", 2, 0)),  # there are only 20 batches
        ([BIG, GPUS], {}, (4, "auto", 3, 1)),
        ([BIG, GPUS], {"device": "cuda", "workers": 9}, (4, "cuda", 3, 1)),
        ([BIG, GPUS], {"device": "cuda", "threads": 6}, (2, "cuda", 6, 1)),
        ([BIG, GPUS], {"device": "cpu"}, (20, "cpu", 1, 0)),
    ],
)
def test_workers_fit_the_machines(machines, settings, expected):
    config = RunConfig(**{"device": "auto"} | settings, model="m", inputs="x", executor="ray")
    assert cluster.workers_for(config, machines, 20) == expected


def test_a_cluster_that_could_never_run_the_job_is_refused():
    config = Job(**job(device="cuda", executor="ray")).config  # this machine needs no GPU
    with pytest.raises(lb.DeviceError, match="cluster has no GPU"):
        cluster.workers_for(config, [BIG, HEAD], 1)
    with pytest.raises(lb.LayerbookError, match="no CPUs"):
        cluster.workers_for(config, [HEAD], 1)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"executor": "rey"}, "did you mean ray"),
        ({"executor": "local", "workers": 2}, "workers is for the executor ray"),
        ({"device": "cuda:1"}, "must be cuda"),
        ({"device": "cudaa"}, "did you mean cuda"),
        ({"model": COLOURS.replace(labels=("red", "green"))}, "2 labels for 3 outputs"),
        ({"inputs": "absent"}, "no file or folder"),
        ({"output": "taken.csv"}, "exists"),
    ],
)
def test_mistakes_show_before_ray_starts(changes, message, monkeypatch):
    monkeypatch.delattr(cluster, "connected")
    Path("taken.csv").touch()
    with pytest.raises(lb.LayerbookError, match=message):
        run(**job(executor="ray") | changes)


def test_a_wrong_ray_address_is_refused_at_once(monkeypatch):
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.delattr(ray, "init")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        closed = f"127.0.0.1:{deaf.getsockname()[1]}"
        for address, message in (closed, "cannot join"), (f"ray://{closed}", "host:port"):
            monkeypatch.setenv("RAY_ADDRESS", address)
            with pytest.raises(lb.LayerbookError, match=message):
                run(**job(executor="ray"))


def test_without_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "layerbook.inference.ray_data", raising=False)
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(lb.LayerbookError, match=r"pip install .layerbook\[ray\]"):
        Job(**job(executor="ray"))
    assert run(**job()).done == 7
