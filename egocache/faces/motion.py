"""How far the whole picture moved between two frames, as it does when the wearer's head turns."""

import numpy as np

SHRINK = 4
PEAKS = 3
PEAK_REACH = 2  # cells round a peak that belong to it


def spectrum(picture: np.ndarray) -> np.ndarray:
    """What `likely_shifts` needs of RGB bytes. The padding lets a shift of over half the picture keep its sign."""
    padding = [(0, -side % SHRINK) for side in picture.shape[:2]]
    green = np.pad(picture[..., 1], padding, "edge").astype(np.float32)
    small = sum(green[row::SHRINK, column::SHRINK] for row in range(SHRINK) for column in range(SHRINK))
    small = np.asarray(small) - np.mean(small)
    # The picture's own edges never move, so they are faded out.
    down, across = (np.minimum(1, 4 * np.hanning(side + 2)[1:-1]).astype(np.float32) for side in small.shape)
    return np.fft.rfft2(small * down[:, None] * across, (2 * len(down), 2 * len(across)))


def likely_shifts(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """The likeliest shifts [PEAKS, 2] as x and y in pixels, best first, by phase correlation.

    There are several because a near person who moves can outweigh the room behind them.
    """
    product = after * before.conj()
    match = np.fft.fftshift(np.fft.irfft2(product / (np.abs(product) ** 0.75 + 1e-6)))
    shifts = []
    for _ in range(PEAKS):
        row, column = divmod(int(match.argmax()), match.shape[1])
        found = match[row, column] > 0  # nothing matches in a blank picture
        shifts.append((column - match.shape[1] // 2, row - match.shape[0] // 2) if found else (0, 0))
        rows = slice(max(0, row - PEAK_REACH), row + PEAK_REACH + 1)
        columns = slice(max(0, column - PEAK_REACH), column + PEAK_REACH + 1)
        match[rows, columns] = 0
    return np.array(shifts, float) * SHRINK
