import av
import numpy as np
import pytest
from PIL import Image

import allweather as aw
from allweather.core.files import file_hash, read_rows
from allweather.core.seeds import episode_seed
from allweather.data.episodes import EpisodeFile
from allweather.fitting.mending import MenderFit


def test_collected_episodes_replay_exactly(small_data):
    file = EpisodeFile(small_data)
    assert file.lengths == [10] * 20
    episode = list(file.read())[3]
    env = aw.make("cartpole-swingup", size=32, masks=True)
    env.reset(seed=episode_seed(0, "collect", 3))
    for t in range(1, 10):
        obs, reward, *_, info = env.step(episode["actions"][t])
        assert np.array_equal(obs, episode["frames"][t])
        assert np.array_equal(info["mask"], episode["masks"][t])
        assert reward == pytest.approx(episode["rewards"][t])


def test_existing_files_are_replaced_only_on_request(tmp_path):
    path = tmp_path / "mine.png"
    path.write_text("mine")
    with pytest.raises(aw.InputError, match="--overwrite"):
        aw.collect("cartpole-swingup", "random", path)
    with pytest.raises(aw.InputError, match="--overwrite"):
        aw.preview(out=path)
    assert path.read_text() == "mine"
    assert Image.open(aw.preview(out=path, steps=30, overwrite=True)).size == (1050, 792)


def test_a_lossless_preview_equals_the_observations(tmp_path):
    path = aw.preview(
        out=tmp_path / "a.mkv", policy=lambda obs: np.ones(6), steps=9, size=45, raw=True
    )
    env = aw.make("walker-walk", "vdcs", size=45)
    seen = [env.reset(seed=episode_seed(0, "evaluate", 0))[0]]
    seen += [env.step(np.ones(6))[0] for _ in range(9)]
    with av.open(path) as container:
        saved = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert np.array_equal(saved, seen)


def test_a_comparison_as_an_animation(tmp_path):
    path = aw.preview(out=tmp_path / "a.webp", policy="reference", adapter="dmc", steps=4)
    assert Image.open(path).n_frames == 5


@pytest.mark.usefixtures("short_episodes")
def test_harden_carries_on_and_leaves_an_adapter_and_a_report(tmp_path, interrupt):
    def harden():
        options = {"minutes": 0.05, "episodes": 2, "size": 32, "widths": (8, 8), "video": False}
        return aw.harden("cartpole-swingup", "random", out=tmp_path, **options)

    interrupt(MenderFit, "update", nth=1)
    with pytest.raises(KeyboardInterrupt):
        harden()
    collected = file_hash(tmp_path / "frames.h5")
    result = harden()
    adapter = aw.Adapter.load(tmp_path)
    assert file_hash(tmp_path / "frames.h5") == collected
    assert (adapter.output, adapter.tasks) == ("restored", ("cartpole-swingup",))
    assert read_rows(tmp_path / "episodes.jsonl")[-1]["adapter_hash"] == adapter.hash
    assert result.report == tmp_path / "report.html"
    assert result.decision in result.report.read_text().lower()


@pytest.mark.parametrize("options", [{"minutes": 0}, {"suites": ["fog"]}, {"episodes": 0}])
def test_harden_checks_everything_first(tmp_path, options):
    with pytest.raises(aw.InputError):
        aw.harden("walker-walk", "reference", out=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
