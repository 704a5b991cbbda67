"""Users' own operators, modes and transition matrices."""

import functools
import itertools
import pickle
from collections import Counter

import numpy as np
import pytest

import allweather as aw
from allweather.corruptions.schedule import Walk
from allweather.corruptions.suites import get_suite

GREY = np.full((8, 8, 3), 100, np.uint8)
MODES = ["clean", "rain@0.9", "snow"]
MATRIX = [[0.9, 0.1, 0], [0.2, 0.5, 0.3], [1, 0, 0]]
TOML = f'modes = ["clean", "rain@0.9", "snow"]\ntransitions = {MATRIX}\n'


def speckle(frame, severity, rng):
    frame[rng.random(frame.shape[:2]) < severity] = 255
    return frame


def test_one_function_makes_an_operator_that_works_everywhere(small_data, tmp_path):
    aw.register_operator("fade", lambda frame, severity, rng: frame * (1 - severity), base=0.25)
    assert (aw.corrupt(GREY, "fade") == 75).all()
    assert (aw.corrupt(GREY, "fade", 0) == 100).all()
    assert aw.make("walker-walk", "video-hard+fade@1").reset(seed=0)[0].max() <= 26
    path = aw.fit(small_data, tmp_path, suites=["fade"], steps=2, widths=(4, 4))
    assert "fade@0.25" in aw.Adapter.load(path).provenance["validation"]["mask_iou_by_mode"]


def test_an_operators_noise_follows_the_seed_and_its_input_is_a_copy():
    aw.register_operator("speckle", speckle)
    first, second = aw.corrupt(np.stack([GREY, GREY]), "speckle", seed=1)
    assert not np.array_equal(first, second)
    assert np.array_equal(first, aw.corrupt(GREY, "speckle", seed=1))
    assert (GREY == 100).all()


def test_an_edited_operator_has_another_hash():
    aw.register_operator("mine", speckle)
    before = get_suite("mine").hash()
    aw.register_operator("mine", lambda frame, severity, rng: frame)
    assert get_suite("mine").hash() != before
    hashes = []
    for gain in (1, 0.5, 1):
        aw.register_operator("mine", functools.partial(lambda f, s, rng, k: k * f, k=gain))
        hashes.append(get_suite("mine").hash())
    assert hashes[0] == hashes[2] != hashes[1]


def test_an_operator_can_be_imported_by_name(tmp_path, monkeypatch):
    (tmp_path / "my_faults.py").write_text("def flip(frame, severity, rng): return 255 - frame")
    monkeypatch.syspath_prepend(tmp_path)
    stream = pickle.loads(pickle.dumps(aw.Stream("my_faults:flip@0.3")))
    assert (stream(GREY) == 155).all()


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda frame, severity, rng: None, "got None"),
        (lambda frame, severity, rng: frame[..., 0], r"got shape \(8, 8\)"),
        (lambda frame, severity, rng: frame * np.nan, "NaN"),
        (lambda frame: frame, "raised TypeError"),
        (lambda frame, severity, rng: 1 / 0, r"ZeroDivisionError.*test_custom\.py, line"),
    ],
)
def test_a_faulty_operator_is_named(function, message):
    aw.register_operator("faulty", function)
    with pytest.raises(aw.InputError, match=f"The operator faulty .*{message}"):
        aw.corrupt(GREY, "faulty")


@pytest.mark.parametrize(("name", "message"), [("rain", "built in"), ("a+b", "only letters")])
def test_bad_names(name, message):
    with pytest.raises(aw.InputError, match=message):
        aw.register_operator(name, speckle)
    with pytest.raises(aw.InputError, match=message):
        aw.register_suite(name, MODES)


def test_a_walk_follows_the_users_matrix():
    suite = aw.register_suite("showers", MODES, np.array(MATRIX))
    walk = Walk(suite.chains[0], np.random.default_rng(0))
    path = [walk.step().corruption for _ in range(30_000)]
    pairs, names = Counter(itertools.pairwise(path)), ["clean", "rain", "snow"]
    found = np.array([[pairs[a, b] for b in names] for a in names])
    assert found / found.sum(1, keepdims=True) == pytest.approx(np.array(MATRIX), abs=0.02)

    stream = aw.Stream("showers", seed=0)
    for _ in range(100):
        assert np.array_equal(stream(GREY), GREY) == (stream.corruption == "clean")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"transitions": [MATRIX[0], [0.2, 0.5, 0.2], MATRIX[2]]},
            r"Row 2 .*rain@0.9.* sums to 0.9",
        ),
        ({"transitions": [*MATRIX[:2], [1.5, -0.5, 0]]}, r"Row 3 .* in \[0, 1\]"),
        ({"transitions": [[np.nan, 1, 0], *MATRIX[1:]]}, r"Row 1 .* in \[0, 1\]"),
        ({"transitions": [[1, 0], *MATRIX[1:]]}, "Row 1 .* needs 3 numbers"),
        ({"transitions": MATRIX[:2]}, "needs 3 rows"),
        ({"transitions": MATRIX, "stay": 0.5}, "not both"),
        ({"stay": 2}, "stay must be"),
        ({"modes": "rain"}, "lists 1 to 256 names"),
        ({"modes": ["rian"]}, "Did you mean rain"),
    ],
)
def test_bad_schedules(options, message):
    with pytest.raises(aw.InputError, match=message):
        aw.register_suite("mine", **{"modes": MODES} | options)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_file_defines_the_same_suite(tmp_path, encoding):
    (tmp_path / "a+b.toml").write_text(TOML, encoding, newline="\r\n")
    expected = aw.register_suite("showers", MODES, MATRIX).hash()
    assert get_suite(str(tmp_path / "a+b.toml")).hash() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TOML.replace("transitions", "transition"), "Did you mean transitions"),
        (TOML.replace("0.5", "0.6"), "Row 2"),
        ("modes = [rain]", "not valid TOML"),
        ((TOML + "# café").encode("cp1252"), "Save it as UTF-8"),
        pytest.param(TOML + " " * 2**20, "over 1 MiB", id="large"),
        ("", "lists 1 to"),
        (None, "cannot be read"),
    ],
)
def test_bad_files_are_named(tmp_path, text, message):
    if text is not None:
        (tmp_path / "mine.toml").write_bytes(text.encode() if isinstance(text, str) else text)
    with pytest.raises(aw.InputError, match=rf"mine\.toml.*{message}"):
        get_suite(str(tmp_path / "mine.toml"))
