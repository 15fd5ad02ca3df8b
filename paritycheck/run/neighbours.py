"""Find the latents that lie nearest to one which no cast explains, by the directions of their sketches."""

import numpy as np

# A latent this close is the same latent after fp8 or added noise. Where several are, the cond decides.
NEAR = 0.2
# How many times further the runner-up must be.
MARGIN = 3.0
_MOST = 16
# Above this many latents, comparing each row with them all would take quadratic time.
_FEW = 4096


def direction_of(sketch: np.ndarray) -> np.ndarray:
    finite = np.where(np.isfinite(sketch), sketch, 0).astype(np.float64)
    return (finite / (np.linalg.norm(finite) or 1.0)).astype(np.float32)


def distances(directions: np.ndarray, direction: np.ndarray) -> np.ndarray:
    return np.linalg.norm(directions - direction, axis=1)


def _bands(directions: np.ndarray) -> np.ndarray:
    """The 256 signs in 16 bands of 16, each with its band's number above it.

    Two latents at the distance NEAR share a band 999 times in 1,000, and nearer ones more often still.
    """
    signs = np.packbits(np.signbit(directions), axis=-1).view(np.uint16)
    return signs + (np.arange(signs.shape[-1]) << 16)


class Neighbours:
    def __init__(self, directions: np.ndarray) -> None:
        self._directions = directions
        bands = _bands(directions)
        order = np.argsort(bands, axis=None)
        self._bands, self._owners = bands.reshape(-1)[order], order // bands.shape[1]

    def near(self, direction: np.ndarray) -> list[int]:
        """The places of those that could be this latent, the nearest first."""
        if len(self._directions) > _FEW:
            bands = _bands(direction)
            spans = zip(self._bands.searchsorted(bands), self._bands.searchsorted(bands, "right"), strict=True)
            sharing = np.unique(np.concatenate([self._owners[start:end] for start, end in spans]))
            if found := _near(self._directions[sharing], direction):
                return sharing[found].tolist()
        return _near(self._directions, direction)


def _near(directions: np.ndarray, direction: np.ndarray) -> list[int]:
    places = np.arange(len(directions))
    if len(places) > _MOST:
        places = np.argpartition(directions @ -direction, _MOST)[:_MOST]
    apart = distances(directions[places], direction)
    order = np.argsort(apart, kind="stable")
    return places[order][apart[order] <= min(NEAR, MARGIN * apart.min(initial=NEAR))].tolist()
