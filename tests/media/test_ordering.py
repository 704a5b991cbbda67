from pathlib import Path

import pytest

from allweather.media.ordering import in_order


@pytest.mark.parametrize(
    "names",
    [
        "2 10 100",
        "0 0.125 0.25 0.5 1 1.05 1.1 10",
        "1700000000.0 1700000000.05 1700000000.1 1700000000.15",
        "t0.5s t1s t1.25s t1.5s",
        "cam2_0,125_rgb cam2_0,25_rgb cam2_1_rgb",
        "t=-1.5 t=-0.25 t=0.0 t=0.5",
        "-2 -1 0 1",
        "0.0 5e-05 0.0001 0.00015",
        "12.30.9.5 12.30.15.125 12.30.15.25 12.31.0.0",
        "09-59-59.5 10-00-00 10-00-00.25",
        "0.050 0.100 0.150",
        "v1.10_0.125 v1.10_0.25 v1.10_0.5",
        # Counts, whose dots and hyphens only separate them.
        "1.1 1.2 1.9 1.10 1.11 2.1",
        "7.0 7.50000000 7.100000000 7.150000000",
        "shot.9 shot.10 shot.11",
        "frame-1 frame-2 frame-10",
        "page_-001 page_-002",
        "Frame frame(1) FRAME(2)",
    ],
)
def test_frames_come_in_order_of_time(names):
    paths = [Path(f"{name}.png") for name in names.split()]
    assert in_order(reversed(paths)) == in_order(sorted(paths)) == paths
