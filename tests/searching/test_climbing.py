"""The order in which a search tries points, on surfaces that are plain functions."""

import itertools
import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

import pinfold as pf
from pinfold.nodes.search.climbing import Climb


def climbed(loss, choices, exists=lambda point: True):
    climb = Climb(choices, exists)
    while points := climb.next_round():
        assert len(climb.losses) < 5000 and not set(points) & climb.losses.keys()
        climb.record({point: loss(point) for point in points})
    return climb


@given(st.integers(0, 10**6), st.lists(st.sampled_from([None, None, 1, 3]), min_size=1, max_size=3))
def test_the_winner_is_the_best_point_tried_and_beats_every_neighbour(seed, choices):
    def loss(point):
        draws = random.Random(f"{seed} {point}")
        bowl = sum((index - 2) ** 2 for index in point) / 10
        return math.inf if draws.random() < 0.1 else round(bowl + draws.random(), 1)

    climb = climbed(loss, choices)
    beside = [
        range(count) if count else range(index - 1, index + 2)
        for count, index in zip(choices, climb.best, strict=True)
    ]
    assert set(itertools.product(*beside)) <= climb.losses.keys()
    assert climb.best == min(climb.losses, key=climb.losses.get)


def test_a_diagonal_valley_is_followed():
    def valley(point):
        return 10 * abs(point[0] - point[1]) + abs(sum(point) - 8)

    assert climbed(valley, [None, None]).best == (4, 4)


def test_a_flat_surface_ends_where_it_began():
    climb = climbed(lambda point: 1.0, [None, None])
    assert (climb.path, len(climb.losses)) == ([(0, 0)], 9)


def test_a_start_among_diverged_points_is_left():
    def loss(point):
        return math.inf if point[0] > -4 else (point[0] + 6) ** 2 + point[1] ** 2

    assert climbed(loss, [None, None]).best == (-6, 0)
    assert not climbed(lambda point: math.inf, [None], lambda point: abs(point[0]) < 4).has_winner


def test_one_more_axis_first_replays_the_search_without_it():
    def loss(point):
        return (point[0] - 3) ** 2 + (point[0] + point[1] + sum(point[2:])) ** 2

    fewer = [(*point, 0) for point in climbed(loss, [None, None]).losses]
    assert list(climbed(loss, [None] * 3).losses)[: len(fewer)] == fewer


def test_values_are_those_that_a_person_would_type():
    linear = pf.Linear(start=0.1, step=0.05, low=0)
    assert [linear.at(n) for n in range(-3, 5)] == [None, 0, 0.05, 0.1, 0.15, 0.2, 0.25, 0.3]
    geometric = pf.Geometric(start=3e-4, factor=10, high=0.03)
    assert [geometric.at(n) for n in range(-1, 4)] == [3e-5, 3e-4, 3e-3, 0.03, None]
    assert [repr(pf.Geometric(start=2).at(n)) for n in (-2, -1, 2)] == ["0.5", "1", "8"]
    assert pf.Geometric(start=1, factor=10).at(400) is None
    fine = pf.Geometric(start=3, factor=1.2, low=1)
    assert [fine.at(n, whole=True) for n in range(-3, 10)] == [
        None,
        1,
        2,
        *range(3, 10),
        11,
        13,
        15,
    ]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pf.Geometric(start=0), "Geometric.start must be above 0"),
        (lambda: pf.Geometric(start=1, factor=1), "factor must be above 1"),
        (lambda: pf.Linear(start=1, step=1, low=2), "outside its bounds"),
        (lambda: pf.Linear(start=1, step=1e-20), "finer than that"),
    ],
)
def test_an_axis_that_cannot_be_walked_is_refused(make, message):
    with pytest.raises(pf.InputError, match=message):
        make()
