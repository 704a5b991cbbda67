import errno
from concurrent.futures import ThreadPoolExecutor

import pytest

from allweather import InputError
from allweather.core import files
from allweather.core.runs import open_run
from allweather.core.seeds import episode_seed


def test_a_failed_write_keeps_the_old_file(tmp_path):
    def fill_the_disk():
        with files.replacing(tmp_path / "a.txt") as scratch:
            scratch.write_text("ne")
            raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "a.txt").write_text("old")
    with pytest.raises(OSError, match="No space"):
        fill_the_disk()
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.txt": "old"}


def test_a_half_written_last_row_is_skipped_but_not_an_earlier_one(tmp_path, caplog):
    path = tmp_path / "rows.jsonl"
    path.write_text('{"a": 1}\n{"a": 2')
    assert files.read_rows(path) == [{"a": 1}]
    assert "half-written" in caplog.text
    path.write_text('{"a": 1\n{"a": 2}\n')
    with pytest.raises(InputError, match="Line 1"):
        files.read_rows(path)
    path.write_bytes(b'{"a": 1}\r{"a": 2},\r')  # its line has ended, so it was not cut off
    with pytest.raises(InputError, match="Line 2"):
        files.read_rows(path)


def test_a_changed_config_is_refused_by_name(tmp_path):
    with open_run(tmp_path, "fit", {"rate": 0.1, "widths": (1, 2)}, {}):
        pass
    with (
        pytest.raises(InputError, match=r"\(rate was 0.1, now 0.2\)"),
        open_run(tmp_path, "fit", {"rate": 0.2, "widths": (1, 2)}, {}),
    ):
        pass


def test_another_command_is_a_second_writer_unless_the_first_runs_it(tmp_path):
    def evaluate():
        with open_run(tmp_path, "evaluate", {}, {}):
            pass

    with open_run(tmp_path, "harden", {}, {}, config_name="harden.json"):
        evaluate()
        with ThreadPoolExecutor() as pool, pytest.raises(InputError, match="Another process"):
            pool.submit(evaluate).result()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["config.json", "harden.json"]


def test_a_row_is_never_joined_to_half_of_another(tmp_path):
    path = tmp_path / "rows.jsonl"
    for ending, kept in (('{"a": 2', []), ('{"a": 2}', [{"a": 2}])):
        path.write_text('{"a": 1}\n' + ending)
        files.append_row(path, {"a": 3})
        assert files.read_rows(path) == [{"a": 1}, *kept, {"a": 3}]


def test_blank_lines_are_no_rows_but_are_counted_as_lines(tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_bytes(b'\n{"a": 1}\r\n \r\n{"a": 2}\n\n')
    assert files.read_rows(path) == [{"a": 1}, {"a": 2}]
    path.write_text('\n{"a": 1}\n\nx\n{"a": 2}\n')
    with pytest.raises(InputError, match="Line 4"):
        files.read_rows(path)


def test_other_work_is_not_written_over(tmp_path):
    (tmp_path / "report.html").write_text("mine")
    with (
        pytest.raises(InputError, match=r"holds report\.html from other work"),
        open_run(tmp_path, "evaluate", {}, {}, ["report.html"]),
    ):
        pass


def test_purposes_never_share_episodes_under_one_seed():
    purposes = ("evaluate", "collect", "train/teacher", "train/policy")
    seeds = {episode_seed(s, p, i) for s in (0, 2026) for p in purposes for i in range(2000)}
    assert len(seeds) == 2 * 4 * 2000
