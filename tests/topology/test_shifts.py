import numpy as np
import pytest

from trojscan import topology


@pytest.mark.parametrize("neurons", [1, 2, 40])
def test_deaths_are_those_of_the_mix_of_clean_and_shifted_samples(neurons):
    rng = np.random.default_rng(neurons)
    clean, shifts = rng.normal(size=(30, neurons)), rng.normal(size=(3, neurons)) * [[0], [1], [10]]
    found = topology.shifted_deaths(np.atleast_2d(np.cov(clean.T, bias=True)), shifts)
    for deaths, shift in zip(found, shifts, strict=True):
        mix = topology.correlation_matrix(np.concatenate([clean, clean + shift]))[0]
        np.testing.assert_allclose(deaths, topology.diagrams(1 - mix)[0][:-1, 1], atol=1e-5)


def test_a_constant_neuron_is_refused():
    with pytest.raises(ValueError, match="constant neuron"):
        topology.shifted_deaths(np.diag([1.0, 0.0]), np.ones((1, 2)))
