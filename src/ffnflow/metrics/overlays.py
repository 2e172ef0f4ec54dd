"""Classes drawn in colour over the image."""

import numpy as np

# Okabe and Ito's colours, which stay distinct with colour blindness. They repeat after class 7.
_COLOURS = np.array(
    [
        (230, 159, 0),
        (0, 158, 115),
        (0, 114, 178),
        (204, 121, 167),
        (213, 94, 0),
        (86, 180, 233),
        (240, 228, 66),
    ]
)


def colour(classes: np.ndarray | int) -> np.ndarray:
    """RGB, for classes above 0."""
    return _COLOURS[(np.asarray(classes, int) - 1) % len(_COLOURS)]


def overlays(
    image: np.ndarray, truth: np.ndarray, known: np.ndarray, predicted: np.ndarray
) -> np.ndarray:
    """uint8 (3, height, width, RGB) of a normalised section. Unknown truth is darkened."""
    grey = np.repeat(255 * (image / 6 + 0.5).clip(0, 1)[..., None], 3, axis=-1)  # ±3 deviations

    def painted(classes: np.ndarray) -> np.ndarray:
        return np.where(classes[..., None] > 0, 0.4 * grey + 0.6 * colour(classes), grey)

    shown_truth = np.where(known[..., None], painted(truth), grey / 4)
    return np.stack([grey, shown_truth, painted(predicted)]).astype(np.uint8)
