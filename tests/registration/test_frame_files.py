from pathlib import Path

import pytest

from tf_equivariant.registration.movies import by_time, frame_names


@pytest.mark.parametrize(
    "stems",
    [
        ["t0s", "t0.25s", "t0.5s", "t1s", "t1.5s", "t10s"],
        ["0", "0.05", "0.5", "2"],
        ["z0.50", "z1.00", "z1.05", "z1.10"],
        ["scan1.1", "scan1.9", "scan1.10", "scan2.1"],
        ["2020.1.2", "2020.1.10", "2020.11.1"],
        ["tilt_-10", "tilt_-2.5", "tilt_0", "tilt_2.5"],
        ["frame-2", "frame-10"],
    ],
)
def test_names_are_in_the_order_of_their_numbers(stems):
    names = [f"{stem}.png" for stem in stems]
    for name in names:
        Path(name).touch()
    assert frame_names(Path()) == names


@pytest.mark.parametrize(
    ("form", "channels"),
    [
        ("run_{c}_000{t}.tif", ["Ch1", "Ch2"]),
        ("r01c01-{c}sk{t}.tif", ["ch1", "ch2", "ch3"]),
        ("well_{c}_t{t}.tif", ["w1DAPI", "w2GFP"]),
        ("{c}/t{t}.tif", ["DAPI", "mCherry"]),
        ("t00{t}{c}.tif", ["c1", "c2"]),
    ],
)
def test_the_files_of_one_time_are_its_channels(form, channels):
    names = [form.format(c=channel, t=time) for channel in channels for time in range(3)]
    assert by_time(names, True) == [names[time::3] for time in range(3)]


def test_other_names_stay_times_and_a_gap_gets_a_warning(caplog):
    for names in ["c1.tif", "c2.tif"], ["ch1_1.tif", "ch1_2.tif"], ["patch1_1.tif", "patch2_1.tif"]:
        assert by_time(names, True) == [[name] for name in names]
    assert not caplog.text
    assert len(by_time(["ch1_1.tif", "ch1_2.tif", "ch2_1.tif"], True)) == 3
    assert "some times lack one" in caplog.text
