import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from allweather import InputError
from allweather.core.files import read_rows, read_toml, walk, write_text
from allweather.corruptions.clip_folder import cached_array


def test_a_walk_meets_each_folder_once_and_nothing_hidden(tmp_path):
    for name in ("in/a/1.png", "in/a/.2.png", "in/.git/3.png", "outside/4.png"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "in/a/loop").symlink_to("..")
    (tmp_path / "in/b").symlink_to("../outside")
    found = [path for _, _, files in walk(tmp_path / "in") for path in files]
    assert found == [tmp_path / "in/a/1.png", tmp_path / "in/b/4.png"]


def test_only_a_strict_walk_refuses_what_cannot_be_listed(tmp_path):
    assert list(walk(tmp_path / "gone")) == []
    with pytest.raises(InputError, match="gone cannot be listed"):
        list(walk(tmp_path / "gone", strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other cache folders")
def test_the_cache_is_where_the_docs_say(tmp_path, monkeypatch):
    monkeypatch.delenv("ALLWEATHER_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    cached_array("key", lambda: np.ones(1))
    assert list(tmp_path.glob(".cache/allweather/arrays/*.npy"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "other"))
    cached_array("key", lambda: np.ones(1))
    assert list(tmp_path.glob("other/allweather/arrays/*.npy"))


def test_writers_of_one_array_do_not_collide(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ALLWEATHER_CACHE", str(tmp_path))
    array = np.arange(500_000)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(cached_array, ["key"] * 4, [array.copy] * 4))
    assert np.array_equal(cached_array("key", None), array)
    assert len(list(tmp_path.rglob("*.npy"))) == 1
    assert not caplog.text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_and_rows_are_read_as_any_editor_writes_them(encoding, tmp_path):
    (tmp_path / "a").write_text('name = "é\u2028"\r\n', encoding)
    (tmp_path / "b").write_text('{"name": "é\u2028"}\r\n{}\r\n', encoding)
    assert read_toml(tmp_path / "a") == {"name": "é\u2028"}
    assert read_rows(tmp_path / "b") == [{"name": "é\u2028"}, {}]


def test_a_name_that_the_locale_could_not_decode_is_written_as_utf_8(tmp_path):
    write_text(tmp_path / "a", b"caf\xc3\xa9 \xff".decode("ascii", "surrogateescape"))
    assert (tmp_path / "a").read_text("utf-8") == "café \ufffd"
