"""A resumed job ends with a fresh run's files, whatever has changed and wherever it stopped."""

import errno
import os
import resource
import shutil
import signal
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import layerbook as lb
from layerbook import layers as L
from layerbook.inference import Job, RunConfig, record, run
from layerbook.inference.row_files import RowFile
from tests.helpers.jobs import COLOURS, folder, job, paint, table  # noqa: F401

each_format = pytest.mark.parametrize("name", ["out.csv", "out.jsonl", "out.npy"])


def contents(place="."):
    """The output and every file that goes with it."""
    return {path.name: path.read_bytes() for path in Path(place).glob("*out.*")}


def restore(files):
    for name in contents():
        os.remove(name)
    for name, data in files.items():
        Path(name).write_bytes(data)


def fresh(settings):
    run(**settings | {"output": f"fresh/{settings['output']}"}, overwrite=True)
    return contents("fresh")


def resumed(settings):
    report = run(**settings, resume=True)
    assert contents() == fresh(settings)
    return report


def change_photos():
    """Of the six results, four stay right."""
    os.remove("photos/1.png")
    paint("photos/2.png", 0)
    paint("photos/3.png", 1)
    paint("photos/00.png", 2)
    paint("photos/9.png", 2)


# What has changed


@each_format
def test_changed_removed_added_and_mended_inputs(name):
    settings = job(output=name, batch_size=2)
    run(**settings)
    change_photos()
    report = resumed(settings)
    assert (report.kept, report.outdated, report.done, report.failed) == (4, 2, 8, 0)
    Path("photos/0.png").write_text("no longer an image")
    assert resumed(settings).failed == 1
    assert resumed(settings | {"inputs": ["photos/9.png", "photos", "photos/9.png"]}).kept == 8


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
@pytest.mark.parametrize("tail", [b"\n", b"\r\n\r\n", bytes(50)])
def test_blank_lines_and_zeros_at_the_end_are_dropped(name, tail):
    settings = job(output=name)
    done = run(**settings).done
    Path(name).write_bytes(Path(name).read_bytes() + tail)
    assert resumed(settings).kept == done


@pytest.mark.parametrize("replaced", [False, True])
def test_a_job_stops_if_its_output_is_taken_away(replaced):
    settings = job(output="out.csv", batch_size=2)
    batches = Job(**settings).batches()
    next(batches)
    os.rename("out.csv", "moved.csv")
    if replaced:
        shutil.copy("moved.csv", "out.csv")
    with pytest.raises(lb.LayerbookError, match=r"removed or replaced out\.csv"):
        list(batches)
    assert resumed(settings).kept == 2 * replaced


def test_other_labels_are_named():
    run(**job(output="out.csv", model=weighted(1)))
    with pytest.raises(lb.LayerbookError, match="label list"):
        run(**job(output="out.csv", model=weighted(1).replace(labels=tuple("abc"))), resume=True)


def test_content_counts_and_times_do_not():
    settings = job(output="out.csv", inputs="*.ppm")
    for name in "ab":
        Path(f"{name}.ppm").write_bytes(b"P6 1 1 255 \xff\0\0")
    run(**settings)
    before = os.stat("a.ppm")
    Path("a.ppm").write_bytes(b"P6 1 1 255 \0\0\xff")
    os.utime("a.ppm", ns=(before.st_atime_ns, before.st_mtime_ns))
    os.utime("b.ppm", (1, 1))
    assert resumed(settings).kept == 1
    assert [row["label_1"] for row in table("out.csv")] == ["blue", "red"]


@each_format
def test_each_sample_of_an_array_counts_by_itself(name):
    settings = job(model=L.FlattenLayer(), inputs="x.npy", raw=True, output=name)
    x = np.random.default_rng(0).random((9, 2, 3), np.float32)
    np.save("x.npy", x[:6])
    run(**settings)
    x[[1, 4]] += 1
    np.save("x.npy", np.asfortranarray(x))
    assert resumed(settings).kept == 4
    np.save("x.npy", x[:3])
    assert resumed(settings).kept == 3
    for other in x.view(np.int32), x.astype(np.float64), x[:, :1]:
        np.save("x.npy", other)
        assert resumed(settings).kept == 0


def test_an_input_that_fails_again_costs_no_copy_of_the_file(monkeypatch):
    settings = job(output="out.npy")
    run(**settings)
    paint("photos/9.png")
    monkeypatch.delattr(RowFile, "write_draft")
    report = resumed(settings)
    assert (report.kept, report.done, report.failed) == (7, 8, 1)


def weighted(weight):
    last = L.FullyConnectedLayer(outputs=3, weight=np.eye(3) * [1, 1, weight])
    return COLOURS.replace(layers=[*COLOURS.layers, last])


@pytest.mark.parametrize(
    "changes",
    [
        {"model": weighted(1.0001)},
        {"model": weighted(1).replace(labels=("red", "green", "navy"))},
        {"model": weighted(1).replace(scores="Probabilities")},
        {"preprocessing": {"transparency": "Black"}},
        {"precision": "Double"},
        {"top_k": 2},
        {"raw": True},
        {"features": "pool"},
        {"max_pixels": 20},
    ],
)
def test_another_model_or_setting_is_refused_by_name(changes):
    settings = job(model=weighted(1), output="out.jsonl", top_k=1)
    run(**settings)
    before = contents()
    with pytest.raises(lb.LayerbookError, match=f"cannot resume.*another .*{next(iter(changes))}"):
        run(**settings | changes, resume=True)
    assert contents() == before


def test_a_setting_that_is_added_later_counts_too():
    class Later(RunConfig):
        sharpen: bool = False

    predictor = Job(**job()).predictor
    before = record.Recipe.of(predictor)
    predictor.config = Later(**dict(predictor.config), sharpen=True)
    assert record.Recipe.of(predictor).changes_since(before) == ["sharpen"]


def test_settings_that_change_no_result_keep_the_rows():
    paint("photos/large.png", size=(9, 9))
    assert run(**job(output="out.csv", max_pixels=50)).failed == 2
    same = {"model": "model.json", "preprocessing": {"resize": [4, 4]}, "top_k": 3}
    report = resumed(job(output="out.csv", batch_size=3, threads=1, **same))
    assert (report.kept, report.failed) == (7, 1)


def test_other_code_runs_every_input_again(monkeypatch):
    def scaled(factor):
        class Scaled(lb.Layer):
            def lower(self, scope, x):
                return x * factor

        return job(model=COLOURS.replace(layers=[*COLOURS.layers, Scaled()]), output="out.csv")

    run(**scaled(2))
    assert resumed(scaled(2)).kept == 7
    assert resumed(scaled(3)).kept == 0
    monkeypatch.setattr(record, "version", lambda name: "99")
    assert resumed(scaled(3)).kept == 0


def test_an_edited_row_is_run_again():
    settings = job(output="out.csv")
    run(**settings)
    Path("out.csv").write_bytes(Path("out.csv").read_bytes().replace(b"red", b"tan", 1))
    assert resumed(settings).outdated == 1


@each_format
def test_an_output_without_a_record_keeps_no_row(name, command):
    settings = job(output=name)
    run(**settings)
    os.remove(f".{name}.record")
    before = contents()
    with pytest.raises(lb.LayerbookError, match="no record of how it was made"):
        run(**settings | {"model": COLOURS.replace(alpha=2.0)}, resume=True)
    assert contents() == before
    change_photos()
    words = "model.json", "photos", "-o", name, "--resume", "--device", "reference"
    status, _, err = command("run", *words)
    assert status == 0 and "not keeping 6 earlier results" in err and "kept" not in err
    assert contents() == fresh(settings)


def test_a_rewritten_output_keeps_its_link_and_its_mode():
    os.symlink("fresh.csv", "link.csv")
    settings = job(output="fresh.csv")
    run(**settings)
    os.chmod("fresh.csv", 0o600)
    change_photos()
    assert run(**settings | {"output": "link.csv"}, resume=True).kept == 4
    assert os.path.islink("link.csv") and os.stat("fresh.csv").st_mode & 0o777 == 0o600
    assert len(table("fresh.csv")) == 8


def test_resuming_does_not_hold_the_rows_in_memory():
    x = np.random.default_rng(0).random((400, 10_000), np.float32)
    np.save("x.npy", x)
    settings = job(model=L.FlattenLayer(), inputs="x.npy", output="out.npy", batch_size=4)
    run(**settings)
    x[3] = 0
    np.save("x.npy", x)
    tracemalloc.start()
    try:
        assert run(**settings, resume=True).kept == 399
        assert tracemalloc.get_traced_memory()[1] < x.nbytes / 4
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(np.load("out.npy"), x)


# Where it stopped


@each_format
def test_any_file_may_be_cut_anywhere(name):
    settings = job(output=name, inputs="photos/[2-4].png")
    run(**settings)
    whole = contents()
    for cut, data in whole.items():
        ends = [i for i, byte in enumerate(data) if byte == ord("\n")]
        for size in {1, 7, 9, *range(0, len(data), 29), *ends, *(end + 1 for end in ends)}:
            restore(whole | {cut: data[:size]})
            run(**settings, resume=True)
            assert contents() == whole, (cut, size)


@contextmanager
def room_for(size):
    """No file can grow past this size, as on a full disk. Python ignores the signal."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@each_format
@pytest.mark.parametrize("resuming", [False, True])
def test_a_full_disk_names_the_file_and_loses_no_row(name, resuming):
    settings = job(output=name, batch_size=2)
    if resuming:
        run(**settings)
        change_photos()
    before, whole = contents(), fresh(settings)
    for size in range(0, max(map(len, whole.values())), 61):
        restore(before)
        work = Job(**settings, resume=True)
        with room_for(size), pytest.raises(lb.LayerbookError, match=f"cannot write {name}"):
            list(work.batches())
        assert run(**settings, resume=True).kept >= work.report.done - work.report.failed
        assert contents() == whole


@pytest.mark.parametrize("name", ["out.csv", "out.npy"])
def test_a_kill_between_any_two_steps_loses_no_row(name, monkeypatch):
    """What a kill would leave is copied after each step that changes a file."""
    settings = job(output=name, batch_size=2)
    run(**settings)
    change_photos()
    whole, work, states = fresh(settings), Job(**settings, resume=True), []

    def observed(step):
        def run_step(*arguments):
            step(*arguments)
            states.append((contents(), work.report.done))

        return run_step

    with monkeypatch.context() as patch:
        for step in "append", "truncate", "write_draft", "commit_draft":
            patch.setattr(RowFile, step, observed(getattr(RowFile, step)))
        list(work.batches())
    assert sum(any("partial" in file for file in files) for files, _ in states) >= 6
    for files, done in states:
        restore(files)
        assert run(**settings, resume=True).kept >= done
        assert contents() == whole


def test_a_rename_that_fails_is_finished_later(monkeypatch):
    settings = job(output="out.npy")
    run(**settings)
    change_photos()
    replace, calls = os.replace, count()

    def only_once(*paths):
        if next(calls):
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    with monkeypatch.context() as patch, pytest.raises(lb.LayerbookError, match=r"out\.npy\.csv"):
        patch.setattr(os, "replace", only_once)
        run(**settings, resume=True)
    assert resumed(settings).kept == 4


def test_a_full_standard_output_is_named():
    command = [sys.executable, "-m", "layerbook", "run", "model.json", "photos"]
    with open("/dev/full", "w") as full:
        done = subprocess.run([*command, "--device=reference"], stdout=full, stderr=subprocess.PIPE)
    assert done.returncode == 2
    assert done.stderr == b"error: cannot write standard output: No space left on device\n"


# One job at a time


@each_format
@pytest.mark.parametrize("choice", ["resume", "overwrite"])
def test_a_second_job_is_refused_under_any_name(name, choice):
    settings = job(output=name, batch_size=2)
    os.symlink(name, f"soft-{name[1:]}")
    os.symlink(".", "here")
    spellings = [name, os.path.abspath(name), f"photos/../{name}", f"here/{name}"]

    def all_are_refused():
        for spelling in spellings:
            with pytest.raises(lb.LayerbookError, match="another job is writing"):
                run(**settings | {"output": spelling, choice: True})

    batches = Job(**settings).batches()
    all_are_refused()
    next(batches)
    os.link(name, f"hard-{name[1:]}")
    spellings += [f"soft-{name[1:]}", f"hard-{name[1:]}"]
    spellings += ["out.npy.csv"] if name == "out.npy" else []
    all_are_refused()
    list(batches)
    assert contents() == fresh(settings) and resumed(settings).kept == 7


def test_the_lock_outlasts_a_rewrite():
    settings = job(output="out.csv", batch_size=2)
    run(**settings)
    change_photos()
    batches = Job(**settings, resume=True).batches()
    next(batches)
    with pytest.raises(lb.LayerbookError, match="another job is writing"):
        run(**settings, resume=True)


def test_a_job_lets_go_when_closed_or_dropped():
    settings = job(output="out.csv", overwrite=True, batch_size=2)
    Job(**settings)
    with Job(**settings) as closed:
        pass
    assert not contents()
    with pytest.raises(lb.LayerbookError, match="make a new Job"):
        next(closed.batches())
    next(Job(**settings).batches())
    assert run(**settings).done == 7


def test_a_killed_job_leaves_no_lock_though_its_child_lives():
    settings = job(model="model.json", output="out.csv", batch_size=2)
    script = f"""if True:
        import os, sys
        from layerbook.inference import Job
        batches = Job({settings}).batches()
        next(batches)
        if not os.fork():
            sys.exit()  # This child's exit must not release its parent's lock.
        os.wait()
        if not os.fork():
            print("forked", flush=True)
        sys.stdin.read()
        os._exit(0)
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as process:
        assert process.stdout.readline() == b"forked\n"
        with pytest.raises(lb.LayerbookError, match=r"another job is writing out\.csv"):
            run(**settings, resume=True)
        process.kill()
        assert process.wait() == -signal.SIGKILL
        assert resumed(settings).kept == 2


def test_an_output_moves_with_its_record():
    run(**job(output="old/out.npy"))
    shutil.copytree("old", ".", dirs_exist_ok=True)
    assert resumed(job(output="out.npy")).kept == 7
