"""Reuse, second writers, kills and full disks in `corrupt` and `restore`."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.core import files
from allweather.media.images import read_image
from allweather.workflows.records import first_row


@pytest.fixture(autouse=True)
def inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in/sub").mkdir(parents=True)
    for name in ("a.png", "sub/b.png"):
        Image.new("RGB", (8, 8), (100, 100, 100)).save(f"in/{name}")


def restore(function, **options):
    return aw.restore("in", "out", aw.Adapter.load(function), **options)


def level(name="out/a.png"):
    return read_image(Path(name))[0, 0, 0]


def times(gain):
    return lambda frame: frame * gain


def test_only_the_same_code_keeps_its_outputs():
    restore(times(2))
    assert len(restore(times(2)).kept) == 2
    for other in (times(0.5), lambda frame: frame + 2):
        outcome = restore(other)
        assert (outcome.kept, len(outcome.failed), level()) == ([], 2, 200)


def test_weights_that_the_code_reads_are_found_by_a_replay():
    def function(frame):
        return frame * np.load("gain.npy")

    np.save("gain.npy", 2.0)
    restore(function)
    assert len(restore(function).kept) == 2
    np.save("gain.npy", 0.5)
    assert len(restore(function).failed) == 2


def test_code_that_draws_random_numbers_carries_on():
    def function(frame):
        return np.random.default_rng().integers(256, size=frame.shape)

    restore(function)
    assert len(restore(function).kept) == 2


def test_code_that_cannot_be_hashed_runs_again():
    lock = threading.Lock()
    restore(lambda frame: lock and frame * 2)
    assert (len(restore(lambda frame: lock and frame // 2).written), level()) == (2, 50)


def test_an_operator_is_judged_by_all_its_code():
    def register(gain):
        aw.register_operator("mine", lambda frame, s, rng: frame * (gain if len(frame) == 8 else 1))

    register(2)
    aw.corrupt_files("in", "out", "mine")
    assert len(aw.corrupt_files("in", "out", "mine").kept) == 2
    register(0.5)
    assert len(aw.corrupt_files("in", "out", "mine").failed) == 2


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (("in/a.png", "out/a.png"), ("in/a.png", "out/a.png")),
        (("in", "out"), ("in", "out")),
        (("in", "out"), ("in/a.png", "out/sub/b.png")),
        (("in", "out"), ("in/sub", "out/sub")),
        (("in/a.png", "out/sub/b.png"), ("in", "out")),
        (("in/sub", "out/sub"), ("in", "out")),
    ],
)
def test_a_second_writer_is_refused_before_any_work(first, second):
    errors = []

    def function(frame):
        with ThreadPoolExecutor() as pool:
            errors.append(pool.submit(aw.corrupt_files, *second, overwrite=True).exception())
        return frame * 2

    written = aw.restore(*first, aw.Adapter.load(function)).written
    assert all("Another process is writing" in str(error) for error in errors)
    assert {level(path) for path in written} == {200}
    assert sum(path.is_file() for path in Path("out").rglob("*")) == 2 * len(written)


@pytest.mark.parametrize("nth", [1, 2])
def test_a_full_disk_ends_a_folder_and_leaves_the_old_files(nth, monkeypatch):
    restore(times(2))
    before = {path: path.read_bytes() for path in Path("out").rglob("*.*")}
    calls = []

    def fsync(descriptor):
        calls.append(descriptor)
        if len(calls) >= nth:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(OSError, match="No space"):
        restore(times(0.5), overwrite=True)
    assert {path: path.read_bytes() for path in Path("out").rglob("*.*")} == before


@pytest.mark.parametrize("nth", [1, 2])
@pytest.mark.parametrize("overwrite", [False, True])
def test_a_stop_between_an_output_and_its_record_mixes_nothing(nth, overwrite, interrupt):
    if overwrite:
        aw.corrupt_files("in", "out", "clean")
    interrupt(Path, "replace", nth)
    with pytest.raises(KeyboardInterrupt):
        aw.corrupt_files("in", "out", "low_light", overwrite=overwrite)
    assert Path("out/a.png").exists() == overwrite
    assert not (overwrite and first_row(Path("out/a.png")))
    assert not aw.corrupt_files("in", "out", "low_light", overwrite=overwrite).failed
    assert files.read_rows(Path("out/a.png.jsonl"))[0]["suite"] == "low_light"
    assert level() < 100


@pytest.mark.parametrize("name", ["a.jpg", "a.bmp", "a.tif", "a.mkv"])
def test_a_last_write_that_is_cut_short_is_an_error(name):
    resource = pytest.importorskip("resource")
    first, second = map(
        Image.fromarray, np.random.default_rng(0).integers(0, 256, (2, 64, 64), "u1")
    )
    first.save("noise.png", save_all=name == "a.mkv", append_images=[second])
    (whole,) = aw.corrupt_files("noise.png", name, "clean").written
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (whole.stat().st_size - 1, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            aw.corrupt_files("noise.png", f"out/{name}", "clean")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list(Path("out").iterdir())
