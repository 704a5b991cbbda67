import re

from allweather.core import progress


def test_a_log_gets_lines_with_the_share_the_note_and_the_time_left(monkeypatch, capsys):
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_LINES", 0)
    with progress.progress("Fitting", 1.0, 0.25) as bar:
        bar.advance(0.25)
        bar.update(0.75, "loss 3")
        bar.advance(0.5)
    expected = r"Fitting: 50%\nFitting: 75% loss 3 \(0:00:\d\d left\)\nFitting: 100% loss 3\n"
    assert re.fullmatch(expected, capsys.readouterr().err)
