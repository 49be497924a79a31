import numpy as np
import pytest

from trojscan import topology

CENTRES = np.array([[-1, -1], [1, -1], [-1, 1], [1, 1]])
CLEAN = ([[1, 0], [-1, 0], [1, 0], [-1, 0]], np.eye(4), 1)
TROJANED = ([[1, 0], [-1, 0], [0, 1], [0, -1]], [[1, 0, 1, 0], [1, 0, 0, 1], [0, 1, 1, 0], [0, 1, 0, 1]], 2)


def cycles(network, kind):
    first, second, threshold = network
    hidden = (CENTRES @ np.transpose(first) >= 0).astype(float)
    activations = np.hstack([hidden, hidden @ np.transpose(second) >= threshold])
    return topology.diagrams(1 - topology.correlation_matrix(activations, kind)[0])[1]


def test_proposition_1():
    assert len(cycles(CLEAN, "pearson")) == 0
    np.testing.assert_allclose(cycles(TROJANED, "pearson"), [[0.42265, 1.33333]], atol=1e-5)
    np.testing.assert_allclose(cycles(TROJANED, "cosine"), [[0.29289, 1.0]], atol=1e-5)
    distance = topology.bottleneck_distance(cycles(CLEAN, "pearson"), cycles(TROJANED, "pearson"))
    assert distance == pytest.approx(0.45534, abs=1e-5)


def test_theorem_1s_sample_size_bounds_the_error_of_a_diagram():
    rng = np.random.default_rng(0)
    population = rng.choice([0.8, 1.0], (50, 6)) * np.where(rng.random((50, 6)) < 0.5, 1, -1)

    def errors(samples):
        exact, *drawn = (
            topology.diagrams(1 - topology.correlation_matrix(rows, "cosine")[0])
            for rows in (population, *(rng.choice(population, samples) for _ in range(20)))
        )
        return np.array([max(map(topology.bottleneck_distance, exact, found)) for found in drawn])

    enough = topology.sample_size(0.1, 0.05, 6, 1, 1.0, 0.64)
    assert errors(enough).max() < 0.1 < np.median(errors(enough // 2000))
    assert topology.sample_size(0.05, 0.05, 6) == pytest.approx(4 * topology.sample_size(0.1, 0.05, 6), rel=1e-3)
    with pytest.raises(ValueError, match="positive"):
        topology.sample_size(0, 0.05, 100)


def test_distance_correlation_follows_its_definition():
    activations = np.random.default_rng(0).normal(size=(40, 2))
    activations[:, 1] += activations[:, 0] ** 2
    centring = np.eye(40) - 1 / 40
    a, b = (centring @ np.abs(column[:, None] - column) @ centring for column in activations.T)
    expected = np.sqrt((a * b).mean() / np.sqrt((a * a).mean() * (b * b).mean()))
    assert topology.correlation_matrix(activations, "distance")[0][0, 1] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("kind", "distinct"), [("pearson", [0, 2, 3]), ("cosine", [0, 2, 3]), ("distance", [0, 3])])
def test_dead_and_duplicate_neurons_are_dropped(kind, distinct):
    signal, other = np.random.default_rng(0).normal(size=(2, 50))
    matrix, live = topology.correlation_matrix(np.column_stack([signal, 0 * signal, 3 * signal, -signal, other]), kind)
    assert live.tolist() == [0, 2, 3, 4]
    assert topology.distinct_neurons(matrix).tolist() == distinct


def test_summaries_leave_out_what_never_dies():
    summary = topology.summarise(np.array([[0, 1.0], [1, 4], [0, np.inf]]))
    assert (summary["count"], summary["max_persistence"], summary["mean_midlife"]) == (2, 3, 1.5)
    assert set(topology.summarise(np.empty((0, 2))).values()) == {0}
