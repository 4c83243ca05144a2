"""The time left, against a made-up clock."""

import pytest

from fedcvr_ray.workflow.progress import ACTORS_START_SECONDS, Forecast


def test_it_allows_for_start_up_and_leaves_that_out_of_the_pace():
    forecast = Forecast(total=100, cores=2, now=0)
    assert forecast.seconds_left(0) == 50 + ACTORS_START_SECONDS
    forecast.note(0, now=40)
    forecast.note(10, now=42)
    assert forecast.seconds_left(42) == 18


def test_it_follows_a_change_of_pace():
    forecast = Forecast(total=1000, cores=1, now=0)
    for second in range(161):
        forecast.note(second if second <= 100 else 100 + 4 * (second - 100), second)
    assert forecast.seconds_left(160) == pytest.approx((1000 - 340) / 4, abs=1)


def test_it_grows_in_a_silence_and_is_never_zero():
    forecast = Forecast(total=10, cores=1, now=0)
    for second in range(10):
        forecast.note(second, second)
    assert forecast.seconds_left(9) < forecast.seconds_left(100)
    forecast.note(10, 101)
    assert forecast.seconds_left(101) == 1
