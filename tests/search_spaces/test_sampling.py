"""Selecting values from a distribution."""

from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

from search_spaces.built_in import list_built_in_ranges
from search_spaces.sampling import compute_relative_position, find_nearest_value, list_grid_values, sample_sobol_point

RANGES = dict(list_built_in_ranges())


def test_grid_values_are_evenly_spaced_on_scale_of_range():
    assert list_grid_values(RANGES["tau"]) == [0.02, 0.0447, 0.1, 0.224, 0.5]
    assert list_grid_values(RANGES["rho_fraction"]) == [0.1, 0.3, 0.5, 0.7, 0.9]
    assert list_grid_values(IntDistribution(1, 3)) == [1, 2, 3]
    assert list_grid_values(FloatDistribution(1.0001, 1.0002)) == [1.0001, 1.0002]
    assert list_grid_values(CategoricalDistribution([18, 36, 72])) == [18, 36, 72]


def test_value_outside_range_is_replaced_by_nearest_value():
    assert find_nearest_value(FloatDistribution(0.1, 1), 0.03) == 0.1
    assert find_nearest_value(CategoricalDistribution([8, 32, 64]), 36) == 32
    assert find_nearest_value(CategoricalDistribution(["a", "b"]), "b") == "b"


def test_sobol_points_cover_ranges_evenly():
    space = {name: RANGES[name] for name in ("tau", "margin", "batch_size")}
    points = [sample_sobol_point(space, 3, index) for index in range(16)]
    for name in ("tau", "margin"):
        bins = [int(16 * compute_relative_position(space[name], point[name])) for point in points]
        assert sorted(bins) == list(range(16))
    assert sorted(point["batch_size"] for point in points) == sorted([18, 36, 72, 144] * 4)
