import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from ripser import ripser
from scipy.spatial.distance import pdist, squareform

from trojscan import topology
from trojscan.topology.persistence import pair


def assert_as_ripser(distances, maxdim=1):
    expected = ripser(distances, maxdim=maxdim, distance_matrix=True)["dgms"]
    for ours, theirs in zip(topology.diagrams(distances, maxdim), expected, strict=True):
        assert sorted(map(tuple, ours)) == sorted(map(tuple, theirs))


@st.composite
def tied_distances(draw):
    points, levels = draw(st.integers(2, 70)), draw(st.sampled_from([2, 3, 8, 1000]))
    rng = np.random.default_rng(draw(st.integers(0, 2**32)))
    distances = squareform(rng.integers(draw(st.integers(0, 1)), levels + 1, points * (points - 1) // 2) / levels)
    copies = rng.integers(0, points, draw(st.integers(0, 3)))
    order = np.concatenate([np.arange(points), copies])
    return distances[order][:, order]


@given(tied_distances())
def test_ties_zeros_and_duplicates_give_ripsers_diagrams(distances):
    assert_as_ripser(distances)


@pytest.mark.parametrize("seed", range(4))
def test_correlation_matrices_give_ripsers_diagrams(seed):
    rng = np.random.default_rng(seed)
    activations = np.maximum(rng.normal(size=(60, 6)) @ rng.normal(size=(6, 300)) + rng.normal(size=(60, 300)), 0)
    assert_as_ripser(1 - topology.correlation_matrix(activations)[0])


def test_more_living_cycles_than_the_first_allocation():
    sides = np.arange(90) % 2
    distances = np.where(sides[:, None] == sides, 2.0, 1.0) + squareform(np.random.default_rng(0).random(4005)) / 10
    np.fill_diagonal(distances, 0)
    assert_as_ripser(distances)


def test_higher_dimensions():
    sphere = np.random.default_rng(0).normal(size=(40, 3))
    assert_as_ripser(squareform(pdist(sphere / np.linalg.norm(sphere, axis=1, keepdims=True))), maxdim=2)


@pytest.mark.parametrize("points", range(4))
def test_fewer_than_four_points(points):
    components, cycles = topology.diagrams(1 - np.eye(points))
    assert components.tolist() == [[0, 1]] * (points - 1) + [[0, np.inf]] * (points > 0)
    assert cycles.shape == (0, 2)


def test_infinite_distances_are_missing_edges():
    square = np.array([[0, 1, np.inf, 1], [1, 0, 1, np.inf], [np.inf, 1, 0, 1], [1, np.inf, 1, 0]])
    assert topology.diagrams(square)[1].tolist() == [[1, np.inf]]


@pytest.mark.parametrize(
    ("distances", "complaint"),
    [
        ([[0, np.nan], [np.nan, 0]], "NaN"),
        ([[0, 1], [2, 0]], "symmetric"),
        ([[0, 1]], "square"),
        (np.eye(2), "diagonal"),
    ],
)
def test_bad_matrices_are_errors(distances, complaint):
    with pytest.raises(ValueError, match=complaint):
        topology.diagrams(distances)


@given(tied_distances())
def test_representatives_are_closed_and_complete_at_birth(distances):
    pairing = pair(distances)
    cycles = topology.representative_cycles(pairing, most=10**6)
    assert sorted((cycle.birth, cycle.death) for cycle in cycles) == sorted(map(tuple, pairing.diagrams()[1]))
    for cycle in cycles:
        assert not (np.bincount(cycle.edges.ravel()) % 2).any()
        assert distances[tuple(cycle.edges.T)].max() == pytest.approx(cycle.birth)


def test_shortcuts_count_layers_crossed():
    ring = squareform(pdist([[0, 0], [1, 0], [1, 1.1], [0, 1.2]]))
    assert topology.death_edges(pair(ring)).tolist() == [[1, 2], [2, 3], [0, 1]]
    assert topology.shortcut_lengths(pair(ring), np.array([0, 1, 2, 3])) == (1.0, 3.0)
