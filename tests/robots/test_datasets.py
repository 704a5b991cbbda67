"""`corrupt`, `restore` and `fit` on robot datasets."""

import json
import shutil

import h5py
import numpy as np
import pytest
from pyarrow import parquet

import allweather as aw
from allweather.core.files import read_json, read_rows
from allweather.data.datasets.lerobot import LeRobot
from allweather.data.episodes import EpisodeFile
from allweather.workflows import map_dataset

WRIST = "observation.images.wrist"


def record_of(out):
    return read_rows(out / "allweather.jsonl" if out.is_dir() else out.with_suffix(".hdf5.jsonl"))


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_each_track_is_its_own_stream_and_keeps_its_noise(dataset, tmp_path):
    outcome = aw.corrupt_files(dataset.path, dataset.out, "gaussian_noise", seed=3)
    record = record_of(dataset.out)
    assert (outcome.written, outcome.frames) == ([dataset.out], len(record))
    firsts = [row for row in record if row["camera"] == dataset.camera and not row["frame"]]
    assert len({row["stream_seed"] for row in record}) == sum(not row["frame"] for row in record)
    for clean, noisy, row in zip(dataset.frames, dataset.read(dataset.out), firsts, strict=True):
        stream = aw.Stream("gaussian_noise", row["stream_seed"], mean_stay=2)
        wanted = stream(clean, duration=1 / row["frames_a_second"]).astype(int)
        assert np.abs(noisy - wanted).mean() < 2 < 8 < np.abs(wanted - clean).mean()
    assert not list(tmp_path.glob(".*"))


def test_restore_starts_a_stream_with_each_episode(dataset):
    class Counting:
        traits = aw.Adapter.load(lambda frame: frame).restorer.inner.traits

        def step(self, frames, state, is_first, names):
            count = state[0] + 1 if state else frames.new_zeros(1)
            return {"restored": 0 * frames + 20 * count}, (count,)

    aw.restore(dataset.path, dataset.out, aw.Adapter(Counting(), "counting"))
    for frames in dataset.read(dataset.out):
        assert frames.mean((1, 2, 3)) == pytest.approx(20 * np.arange(len(frames)), abs=2)


@pytest.mark.parametrize("kind", ["lerobot-v3", "lerobot-v2", "lerobot-v3-images"])
def test_lerobots_statistics_and_notes_follow_and_the_rest_stays(make_dataset, kind):
    made = make_dataset(kind)
    aw.corrupt_files(made.path, made.out, "low_light")
    episodes = [frames / 255 for frames in made.read(made.out)]
    if kind == "lerobot-v2":
        found = [row["stats"][WRIST] for row in read_rows(made.out / "meta/episodes_stats.jsonl")]
    else:
        rows = parquet.read_table(made.out / "meta/episodes/0/0.parquet").to_pylist()
        found = [{k.removeprefix(f"stats/{WRIST}/"): v for k, v in row.items()} for row in rows]
        found.append(read_json(made.out / "meta/stats.json")[WRIST])
        episodes.append(np.concatenate(episodes))
    for stats, frames in zip(found, episodes, strict=True):
        assert stats["count"] == [len(frames)]
        for name, function in (("mean", np.mean), ("std", np.std), ("q50", np.median)):
            wanted = function(frames, axis=(0, 1, 2))[:, None, None]
            assert np.array(stats[name]) == pytest.approx(wanted, abs=0.01)
    before, after = contents(made.path), contents(made.out)
    changed = {str(path) for path in before if before[path] != after[path]}
    if kind == "lerobot-v3-images":
        old, new = (parquet.read_table(root / "data/0/0.parquet") for root in (made.path, made.out))
        assert old.select([0, 1, 2]) == new.select([0, 1, 2])
        return
    assert not any(name.startswith(("data", "videos/observation.images.range")) for name in changed)
    notes = read_json(made.out / "meta/info.json")["features"][WRIST]["info"]
    assert notes == {"video.codec": "h264", "video.pix_fmt": "yuv444p", "video.crf": None}


def test_all_else_in_an_hdf5_file_stays(make_dataset):
    made = make_dataset("robomimic")
    aw.corrupt_files(made.path, made.out)
    with h5py.File(made.path) as old, h5py.File(made.out) as new:
        old.visit((names := []).append)
        for name in names:
            assert dict(old[name].attrs) == dict(new[name].attrs)
            if isinstance(old[name], h5py.Dataset):
                assert np.array_equal(old[name], new[name]) != name.endswith("image")
        assert new["data/demo_2/obs/wrist_image"].compression == "gzip"


def test_minaris_id_follows_the_folder(make_dataset, tmp_path):
    out = tmp_path / "arm" / "wet-v0"
    aw.corrupt_files(make_dataset("minari").path / "data/main_data.hdf5", out)
    assert read_json(out / "data/metadata.json")["dataset_id"] == "arm/wet-v0"


def test_a_stopped_copy_carries_on_to_the_same_files(
    make_dataset, interrupt, monkeypatch, tmp_path
):
    made = make_dataset("lerobot-v3")
    aw.corrupt_files(made.path, tmp_path / "unbroken")
    monkeypatch.setattr(map_dataset, "cpu_cores", lambda: 1)
    interrupt(LeRobot, "write_part", nth=6)
    with pytest.raises(KeyboardInterrupt):
        aw.corrupt_files(made.path, made.out)
    assert not made.out.exists()
    interrupt(LeRobot, "write_part", nth=2)  # only one track is left
    aw.corrupt_files(made.path, made.out)
    assert contents(made.out) == contents(tmp_path / "unbroken")


def test_an_output_is_kept_or_replaced_only_as_asked(make_dataset, tmp_path):
    made = make_dataset("minari")
    aw.corrupt_files(made.path, made.out)
    assert aw.corrupt_files(made.path, made.out).kept == [made.out]
    with pytest.raises(aw.InputError, match="pass --overwrite"):
        aw.corrupt_files(made.path, made.out, seed=1)
    aw.corrupt_files(made.path, made.out, seed=1, overwrite=True)
    assert record_of(made.out)[0]["seed"] == 1
    shutil.copytree(made.path, tmp_path / "theirs")
    with pytest.raises(aw.InputError, match="no dataset that allweather wrote"):
        aw.corrupt_files(made.path, tmp_path / "theirs", overwrite=True)
    with pytest.raises(aw.InputError, match="overlaps"):
        aw.corrupt_files(made.path, tmp_path, overwrite=True)
    with pytest.raises(aw.InputError, match="Give each dataset by itself"):
        aw.corrupt_files(tmp_path, tmp_path.with_name("elsewhere"))


def edit_info(**changes):
    return lambda path: path.write_text(json.dumps(read_json(path) | changes))


def cut_short(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def shortened(path):
    shutil.copy(path.with_name("0.mp4"), path)


@pytest.mark.parametrize(
    ("kind", "file", "damage", "said"),
    [
        ("lerobot-v3", f"videos/{WRIST}/0/1.mp4", lambda path: path.unlink(), "1.mp4 is missing"),
        ("lerobot-v3", f"videos/{WRIST}/0/1.mp4", cut_short, "1.mp4 cannot be read"),
        ("lerobot-v3", f"videos/{WRIST}/0/1.mp4", shortened, "1.mp4 is dam.*frame 5 of episode 1"),
        ("lerobot-v3", "data/0/0.parquet", cut_short, "0.parquet is damaged"),
        ("lerobot-v3", "meta/info.json", lambda path: path.unlink(), "lacks meta/info.json"),
        ("lerobot-v3", "meta/info.json", edit_info(codebase_version="v9"), "is of version v9"),
        ("lerobot-v3", "meta/info.json", edit_info(total_episodes=4), "3 of 4 episodes"),
        ("lerobot-v2", "meta/info.json", edit_info(data_path="../rows"), "lies outside it"),
        ("lerobot-v2", "meta/episodes.jsonl", lambda path: path.unlink(), "0 of 3 episodes"),
        ("robomimic", "", cut_short, "source.hdf5 is damaged"),
        ("robomimic", "", lambda path: h5py.File(path, "w").close(), "unknown layout"),
        ("minari", "data/main_data.hdf5", cut_short, "main_data.hdf5 is damaged"),
        ("minari", "data/metadata.json", edit_info(data_format="zarr"), "data_format 'zarr'"),
        ("minari-arrow", "data/1/part-0.arrow", cut_short, "part-0.arrow is damaged"),
    ],
)
def test_damage_is_named_and_nothing_is_left(make_dataset, kind, file, damage, said, tmp_path):
    made = make_dataset(kind)
    damage(made.path / file)
    with pytest.raises(aw.InputError, match=said):
        aw.corrupt_files(made.path, made.out)
    assert list(tmp_path.iterdir()) == [made.path]


def test_only_tables_need_a_pyarrow_that_loads(make_dataset, python, tmp_path):
    made = make_dataset("minari-arrow")
    (tmp_path / "pyarrow.py").write_text("raise ImportError('it requires NumPy 2')")
    result = python(
        "import sys\nimport allweather as aw\nfrom allweather.cli import main\n"
        "aw.fit, aw.harden, aw.restore, aw.score\n"
        f"sys.exit(main(['corrupt', {str(made.path)!r}, 'copy']))"
    )
    assert result.returncode == 2
    assert result.stderr.endswith("load (it requires NumPy 2). Run `pip install 'pyarrow<26'`.\n")


@pytest.mark.parametrize("kind", ["lerobot-v3", "robomimic"])
def test_a_fit_holds_out_whole_episodes_and_is_made_for_the_policy(make_dataset, kind, tmp_path):
    made = make_dataset(kind)

    def policy(step):
        return [step[made.camera][:8, :8].std(), step[made.state][1]]

    options = {"steps": 2, "widths": (4, 4), "batch_size": 2, "suites": ["haze"], "monitor": False}
    path = aw.fit(made.path, tmp_path / "run", policy=policy, **options)
    assert aw.Adapter.load(path).provenance["policy"]["losses"] == ["saliency"]
    header = EpisodeFile(tmp_path / "run/frames.h5").header
    episodes = [name.partition("/")[0] for name in header["recordings"]]
    (held,) = {episodes[i] for i in header["held_out"]}
    assert episodes.count(held) == len(header["held_out"])
    row = read_rows(tmp_path / "run/scores.jsonl")[1]
    assert row["episodes"] == [int(held.removeprefix("episode_"))]
    assert row["without"]["action_shift"] > 0
