import time

from hypothesis import given
from hypothesis import strategies as st

from farm.monitor import charts
from farm.monitor.plot import Point, build_plot, parse_coordinate

NUMBERS = st.floats().filter(lambda number: parse_coordinate(number) is not None)


@given(st.lists(st.tuples(st.floats(0, 1e7), st.sampled_from(["succeeded", "failed"])), min_size=1))
def test_histogram_counts_each_run_time_once(run_times):
    bins = charts.build_histogram(run_times)
    assert sum(time_bin.counts.total() for time_bin in bins) == len(run_times)
    assert max(time_bin.height for time_bin in bins) == 1


@given(st.lists(st.tuples(st.text(max_size=2) | NUMBERS.map(repr), NUMBERS), min_size=1))
def test_markers_are_within_bounds_and_ordered_by_value(pairs):
    markers = build_plot([Point("", parameter, value) for parameter, value in pairs]).markers
    assert all(-10 <= x <= 110 and -0.01 <= y <= 100.01 for x, y, _ in markers)
    heights = [y for _, y, _ in sorted(markers, key=lambda marker: marker[2].value)]
    assert heights == sorted(heights, reverse=True)


def test_x_ticks_are_sorted_numerically_and_keep_their_text():
    plot = build_plot([Point("", parameter, 1) for parameter in ("1e-2", "3e-4", "007")])
    assert [label for _, label in plot.x_ticks] == ["3e-4", "1e-2", "007"]


def test_non_finite_and_non_numeric_values_are_not_coordinates():
    assert [parse_coordinate(cell) for cell in (float("inf"), float("nan"), 10**400, True, "x", [1])] == [
        None
    ] * 6


def test_throughput_requires_two_recent_samples():
    now = time.monotonic()
    assert charts.compute_throughput([(now - 1000, 0), (now, 50)]).rate is None
    assert round(charts.compute_throughput([(now - 2, 10), (now, 50)]).rate) == 20
