import numpy as np
import pytest

from ffnflow.geometry import Box
from ffnflow.tasks.affinity.places import center_among_boundaries

OUTPUT = Box.around((0, 0, 0), (4, 10, 14))


def drawn(labels, most, count=3000):
    centers, rng = Box.of_shape(labels.shape).shifts_that_hold(OUTPUT), np.random.default_rng(0)
    found = [
        center_among_boundaries(lambda box: labels[box.slices], centers, OUTPUT, most, rng)
        for _ in range(count)
    ]
    assert all(center in centers for center in found)
    return np.array(found)


@pytest.mark.parametrize("most", [1, 2, 8])
def test_thin_neurites_are_preferred_and_a_cell_body_is_still_seen(most):
    labels = np.full((6, 30, 2000), 2**63 + 1, np.uint64)
    labels[..., 1000:] = np.arange(1000) // 3
    in_the_body = np.mean(drawn(labels, most)[:, 2] < 1000)
    # It is taken only if all of 1 to `most` candidates lie in it.
    assert in_the_body == pytest.approx(np.mean(0.5 ** np.arange(1, most + 1)), abs=0.03)


def test_the_faces_of_a_small_volume_are_seen_more_often():
    labels = np.ones((6, 30, 50), np.uint8)
    at_the_face = -OUTPUT.start[2]
    plain, pushed = (np.mean(drawn(labels, most)[:, 2] == at_the_face) for most in (1, 2))
    assert pushed > 2 * plain > 0
