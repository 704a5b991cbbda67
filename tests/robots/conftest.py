"""Small datasets of every kind, written from their published layouts, with plain readers."""

import io
import json
import types
from fractions import Fraction

import av
import h5py
import numpy as np
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import feather, parquet

LENGTHS, FPS, SIZE = (5, 7, 4), 30, (32, 48)
TASKS = ("lift the cube", "")
TOP, WRIST, DEPTH = (f"observation.images.{name}" for name in ("top", "wrist", "range"))


def frames_of(episode, camera=0, extra=0):
    """A smooth picture whose brightness tells the step."""
    y, x = np.indices(SIZE)
    base = np.stack([2 * y + 40 * camera, x + 30 * episode, x + y], -1)
    return np.uint8([base + 40 + 8 * t for t in range(LENGTHS[episode] + extra)])


def states_of(episode, extra=0):
    return np.float32([[episode, t] for t in range(LENGTHS[episode] + extra)])


def write_mp4(path, frames):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", FPS, {"qp": "1", "g": "4"})
        stream.height, stream.width, stream.pix_fmt = *SIZE, "yuv444p"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())


def read_mp4(path):
    with av.open(path) as container:
        frames = list(container.decode(video=0))
        times = [frame.pts * frame.time_base for frame in frames]
        assert times == [Fraction(t, FPS) for t in range(len(frames))]
        return np.array([frame.to_ndarray(format="rgb24") for frame in frames])


def encoded(frame, kind):
    Image.fromarray(frame).save(data := io.BytesIO(), kind, quality=100, subsampling=0)
    return data.getvalue()


def decoded(rows):
    return np.array([Image.open(io.BytesIO(row)) for row in rows])


def write_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.Table.from_pylist(rows), path, row_group_size=4)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def lerobot(root, version, dtype):
    """In v3.0 the top camera has one file, and the wrist two."""
    (root / "meta").mkdir(parents=True)
    notes = {"video.codec": "av1", "video.pix_fmt": "yuv420p", "video.crf": 30}
    camera = {"dtype": dtype, "shape": [*SIZE, 3], "info": notes}
    features = {TOP: camera, WRIST: camera}
    if dtype == "video":
        features[DEPTH] = camera | {"info": notes | {"is_depth_map": True}}
    cameras = list(features)
    for key in ("observation.state", "episode_index", "task_index"):
        features[key] = {"dtype": "float32", "shape": [2]}
    info = {"codebase_version": version, "fps": FPS, "total_episodes": 3, "chunks_size": 2}
    name = "{chunk_index}/{file_index}" if version == "v3.0" else "{episode_chunk}/{episode_index}"
    info |= {"data_path": f"data/{name}.parquet", "video_path": f"videos/{{video_key}}/{name}.mp4"}
    (root / "meta/info.json").write_text(json.dumps(info | {"features": features}))

    def place(episode, key):
        if version != "v3.0":
            return episode // 2, episode
        return 0, int(key == WRIST and episode > 0)

    stale = {name: [[[0.0]]] * 3 for name in ("min", "mean", "std", "q50")} | {"count": [1]}
    rows, videos, episodes = {}, {}, []
    for episode, length in enumerate(LENGTHS):
        episodes.append(meta := {"episode_index": episode, "length": length})
        steps = [
            {"observation.state": list(state), "episode_index": episode, "task_index": episode % 2}
            for state in states_of(episode)
        ]
        rows.setdefault("data/{}/{}.parquet".format(*place(episode, None)), []).extend(steps)
        for number, key in enumerate(cameras):
            if dtype == "image":
                for step, frame in zip(steps, frames_of(episode, number), strict=True):
                    step[key] = {"bytes": encoded(frame, "PNG"), "path": "frame.png"}
            video = videos.setdefault("videos/{}/{}/{}.mp4".format(key, *place(episode, key)), [])
            if version == "v3.0":
                meta |= {"data/chunk_index": 0, "data/file_index": 0}
                meta |= {f"stats/{key}/{name}": value for name, value in stale.items()}
                where = (*place(episode, key), len(video) / FPS)
                names = ("chunk_index", "file_index", "from_timestamp")
                meta |= {f"videos/{key}/{n}": v for n, v in zip(names, where, strict=True)}
            video.extend(frames_of(episode, number))
    for file, some in rows.items():
        write_table(root / file, some)
    for file, frames in videos.items() if dtype == "video" else ():
        write_mp4(root / file, frames)
    tasks = [{"task_index": index, "task": task} for index, task in enumerate(TASKS)]
    if version == "v3.0":
        write_table(root / "meta/episodes/0/0.parquet", episodes)
        write_table(root / "meta/tasks.parquet", tasks)
        (root / "meta/stats.json").write_text(json.dumps(dict.fromkeys(cameras, stale)))
    else:
        write_lines(root / "meta/episodes.jsonl", episodes)
        write_lines(root / "meta/tasks.jsonl", tasks)
        stats = [{"episode_index": n, "stats": dict.fromkeys(cameras, stale)} for n in range(3)]
        write_lines(root / "meta/episodes_stats.jsonl", stats)

    def read(folder):
        if dtype == "video":
            paths = sorted(folder.glob(f"videos/{WRIST}/*/*.mp4"))
            frames = np.concatenate([read_mp4(path) for path in paths])
        else:
            tables = map(parquet.read_table, sorted(folder.glob("data/*/*")))
            frames = decoded(row[WRIST]["bytes"] for table in tables for row in table.to_pylist())
        return np.split(frames, np.cumsum(LENGTHS)[:-1])

    return types.SimpleNamespace(path=root, read=read, camera=WRIST, state="observation.state")


def robomimic(root):
    path = root.with_suffix(".hdf5")
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(total=sum(LENGTHS), env_args='{"env_kwargs": {}}')
        file["mask/train"] = np.array(["demo_0"], "S")
        for episode, number in enumerate((0, 2, 10)):
            demo = file.create_group(f"data/demo_{number}")
            demo.attrs.update(num_samples=LENGTHS[episode], model_file="<mujoco/>")
            demo["actions"] = states_of(episode)
            columns = {"wrist_image": frames_of(episode, 1, 1), "state": states_of(episode, 1)}
            columns["wrist_depth"] = frames_of(episode, 0, 1)[..., :1]
            for key, column in columns.items():
                demo.create_dataset(f"obs/{key}", data=column[:-1], compression="gzip")
                demo[f"next_obs/{key}"] = column[1:]

    def read(path):
        with h5py.File(path) as file:
            demos = [file[f"data/demo_{number}"] for number in (0, 2, 10)]
            pairs = [(d["obs/wrist_image"][()], d["next_obs/wrist_image"][()]) for d in demos]
        assert all(np.array_equal(obs[1:], later[:-1]) for obs, later in pairs)
        return [obs for obs, _ in pairs]

    return types.SimpleNamespace(path=path, read=read, camera="wrist_image", state="state")


def minari(root, form, jpeg):
    def box(shape, dtype, high):
        bounds = {"low": np.zeros(shape).tolist(), "high": np.full(shape, high).tolist()}
        return {"type": "Box", "dtype": dtype, "shape": shape, **bounds}

    (root / "data").mkdir(parents=True)
    parts = {"image": box([*SIZE, 3], "uint8", 255), "state": box([2], "float32", 99)}
    metadata = {"total_episodes": 3, "data_format": form, "dataset_id": "arm/source-v0"}
    metadata["observation_space"] = json.dumps({"type": "Dict", "subspaces": parts})
    (root / "data/metadata.json").write_text(json.dumps(metadata))
    for episode, length in enumerate(LENGTHS):
        frames, states = frames_of(episode, 1), states_of(episode)
        images = [encoded(frame, "JPEG") if jpeg else frame for frame in frames]
        if form == "hdf5":
            with h5py.File(root / "data/main_data.hdf5", "a") as file:
                group = file.create_group(f"episode_{episode}")
                group["rewards"], group["observations/state"] = np.ones(length - 1), states
                shape, dtype = ((length,), h5py.vlen_dtype("u1")) if jpeg else (frames.shape, "u1")
                column = group.create_dataset("observations/image", shape, dtype)
                for t, image in enumerate(images):
                    column[t] = np.frombuffer(image, "u1") if jpeg else image
            continue
        pictures = (
            pa.array(images)
            if jpeg
            else pa.FixedSizeListArray.from_arrays(frames.ravel(), frames[0].size)
        )
        fields = [pictures, pa.FixedSizeListArray.from_arrays(states.ravel(), 2)]
        observations = pa.StructArray.from_arrays(fields, list(parts))
        table = pa.table({"observations": observations, "rewards": np.ones(length)})
        (root / f"data/{episode}").mkdir()
        write = feather.write_feather if form == "arrow" else parquet.write_table
        write(table, root / f"data/{episode}/part-0.{form}")

    def read(folder):
        if form == "hdf5":
            with h5py.File(folder / "data/main_data.hdf5") as file:
                found = [file[f"episode_{n}/observations/image"][()] for n in range(3)]
        else:
            load = feather.read_table if form == "arrow" else parquet.read_table
            tables = [load(folder / f"data/{n}/part-0.{form}") for n in range(3)]
            found = [[row["image"] for row in t["observations"].to_pylist()] for t in tables]
        return [decoded(rows) if jpeg else np.uint8(rows).reshape(-1, *SIZE, 3) for rows in found]

    return types.SimpleNamespace(path=root, read=read, camera="image", state="state")


KINDS = {
    "lerobot-v3": (lerobot, "v3.0", "video"),
    "lerobot-v3-images": (lerobot, "v3.0", "image"),
    "lerobot-v2": (lerobot, "v2.1", "video"),
    "robomimic": (robomimic,),
    "minari": (minari, "hdf5", True),
    "minari-raw": (minari, "hdf5", False),
    "minari-arrow": (minari, "arrow", True),
    "minari-parquet-raw": (minari, "parquet", False),
}


@pytest.fixture
def make_dataset(tmp_path):
    """Returns its `path`, a plain `read` of one `camera`, the `frames` put in, and a free `out`."""

    def make(kind):
        write, *arguments = KINDS[kind]
        made = write(tmp_path / "source", *arguments)
        made.frames = [frames_of(episode, 1) for episode in range(3)]
        made.out = made.path.with_stem("copy-v0")
        return made

    return make


@pytest.fixture(params=KINDS)
def dataset(request, make_dataset):
    return make_dataset(request.param)
