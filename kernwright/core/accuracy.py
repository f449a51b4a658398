"""The one definition of a right answer."""

import numpy as np

from kernwright.core.dtypes import HostArray, unsigned


def largest_magnitude(exact: HostArray) -> float:
    """max|exact| over the finite elements."""
    if exact.size == 0:
        return 0.0
    largest = max(abs(float(exact.max())), abs(float(exact.min())))
    if np.isfinite(largest):
        return largest
    return largest_magnitude(exact[np.isfinite(exact)])


def wrong_elements(got: HostArray, exact: HostArray, tolerance: float) -> HostArray:
    """Marks the elements outside `tolerance * (|exact| + max|exact| / 2)`. At 0, those whose bits differ."""
    if tolerance == 0:
        bits = unsigned(got.itemsize)
        return np.asarray(got.view(bits) != exact.astype(got.dtype, copy=False).view(bits))
    precise = np.result_type(got.dtype, exact.dtype, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        rounded = exact.astype(got.dtype, copy=False)
        got, exact = got.astype(precise, copy=False), exact.astype(precise, copy=False)
        close = np.abs(got - exact) <= tolerance * (np.abs(exact) + largest_magnitude(exact) / 2)
    # The nearest value of the type is right even where that is infinite, or coarser than the tolerance.
    return np.asarray(~((close & np.isfinite(exact)) | (got == rounded) | (np.isnan(got) & np.isnan(exact))))


def spread(exact: HostArray, *disturbed: HostArray) -> HostArray:
    """How far each element moved at most. It is infinite where only one of two values is a number."""
    largest = np.zeros(exact.shape)
    with np.errstate(invalid="ignore"):
        for other in disturbed:
            same = (other == exact) | ((other != other) & (exact != exact))
            distance = np.nan_to_num(np.abs(other.astype(np.float64) - exact), nan=np.inf)
            largest = np.maximum(largest, np.where(same, 0, distance))
    return largest


def mismatch(got: HostArray, exact: HostArray, tolerance: float, slack: HostArray | None = None) -> str | None:
    """Says how an answer is wrong, or None if it is right. `slack` widens each element's bound."""
    wrong = wrong_elements(got, exact, tolerance)
    if slack is not None and wrong.any():
        bound = slack + tolerance * (np.abs(exact.astype(np.float64)) + largest_magnitude(exact) / 2)
        wrong = wrong & ~((slack > 0) & ((spread(exact, got) <= bound) | np.isinf(slack)))
    if not wrong.any():
        return None
    first = tuple(int(index) for index in np.unravel_index(wrong.argmax(), wrong.shape))
    return f"{wrong.sum()} of {wrong.size} elements are wrong; at {first} it gave {got[first]} for {exact[first]}"
