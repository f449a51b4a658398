"""A Gaussian process that predicts how a config will rank among the measured ones."""

import math
from statistics import NormalDist

import numpy as np

from .space import Candidates, Floats, Indices

# What a full gap adds to the squared distance before anything is learned: for a knob with no order, and for
# each aspect (unequal, rank, power of two) of one with an order.
_UNORDERED_WEIGHT = 0.15
_ORDERED_WEIGHTS = (0.05, 0.25, 0.1)
_NOISE = 0.01
# Keeps the covariance positive definite in spite of single-precision distances and duplicate configs.
_NOISE_FLOOR = 1e-3
# The variance of a constant shared by all configs. The measured ones are mostly good, so their mean will not do.
_OFFSET = 1.0
# Counts nearly matching the best as an improvement: on a plateau of near ties, one of them is the winner.
_SLACK = 0.05
_LEARNING_STEPS = 3


class Surrogate:
    """A Matern 3/2 process over a distance that weighs each aspect of each knob by its learned relevance."""

    def __init__(self, space: Candidates) -> None:
        self._knobs = space.knobs
        weights: list[float] = []
        for knob in self._knobs:
            weights += _ORDERED_WEIGHTS[: knob.aspects] if knob.aspects > 1 else [_UNORDERED_WEIGHT]
        self._prior = np.log([*weights, _NOISE])
        self._log_parameters = self._prior.copy()

    def learn(self, measured: Indices, times: Floats) -> None:
        """Moves the weights and the noise a few gradient steps towards their most probable values."""
        count, scores = len(measured), _scores(times)
        gaps = np.concatenate([knob.gaps(knob.levels[measured], knob.levels[measured]) for knob in self._knobs])
        gaps = gaps.reshape(len(gaps), -1)
        for _ in range(_LEARNING_STEPS):
            # The prior is log-normal. The likelihood's curvature grows with the data, so the step shrinks.
            gradient = self._likelihood_gradient(gaps, scores) - (self._log_parameters - self._prior)
            self._log_parameters += np.clip(gradient * 0.25 / (1 + count / 50), -0.5, 0.5)

    def promise(self, candidates: Indices, measured: Indices, times: Floats, pending: Indices) -> Floats:
        """The logarithm of each candidate's expected improvement.

        Pending configs are taken to come out as predicted. That leaves the mean alone and removes the
        uncertainty around them, which spreads a batch out.
        """
        count, known, scores = len(measured), np.concatenate([measured, pending]), _scores(times)
        factor = np.linalg.cholesky(self._covariance(self._distances(known, known)))
        whiten = np.linalg.inv(factor)
        residuals = whiten[:count, :count] @ scores
        best = np.max(factor[count:, :count] @ residuals, initial=scores.max())

        loadings = (_matern(self._distances(candidates, known)) + _OFFSET) @ whiten.T.astype(np.float32)
        mean = loadings[:, :count] @ residuals
        variance = np.maximum(1 + _OFFSET - np.einsum("ij,ij->i", loadings, loadings), 1e-6)
        deviation = np.sqrt(variance * (np.mean(residuals**2) + 1e-9))
        return _log_expected_improvement(mean - best + _SLACK, deviation)

    def _likelihood_gradient(self, gaps: Floats, scores: Floats) -> Floats:
        """Of the log marginal likelihood by the log parameters, with the overall scale at its best value."""
        count, parameters = len(scores), np.exp(self._log_parameters)
        distances = (parameters[:-1].astype(np.float32) @ gaps).reshape(count, count)
        inverse = np.linalg.inv(self._covariance(distances))
        solved = inverse @ scores
        by_covariance = 0.5 * (np.outer(solved, solved) * count / (scores @ solved + 1e-9) - inverse)
        by_distance = -1.5 * np.exp(-np.sqrt(3 * distances)) * by_covariance.astype(np.float32)
        gradient: Floats = parameters * np.append(gaps @ by_distance.ravel(), np.trace(by_covariance))
        return gradient

    def _covariance(self, distances: Floats) -> Floats:
        noise = math.exp(self._log_parameters[-1]) + _NOISE_FLOOR
        return _matern(distances.astype(np.float64)) + _OFFSET + noise * np.eye(len(distances))

    def _distances(self, rows: Indices, columns: Indices) -> Floats:
        """Squared distances. A knob has few levels, so its share is worked out for each level and looked up."""
        weights = np.exp(self._log_parameters).astype(np.float32)
        total = np.zeros((len(rows), len(columns)), dtype=np.float32)
        for knob in self._knobs:
            own, weights = weights[: knob.aspects], weights[knob.aspects :]
            levels, positions = np.arange(knob.size), knob.levels[rows]
            if knob.size > len(rows):
                levels, positions = positions, np.arange(len(rows))
            total += np.einsum("a,aij->ij", own, knob.gaps(levels, knob.levels[columns]))[positions]
        return total


def _matern(distances: Floats) -> Floats:
    scaled = np.sqrt(3 * distances)
    correlation: Floats = (1 + scaled) * np.exp(-scaled)
    return correlation


def _scores(times: Floats) -> Floats:
    """Ranks as normal quantiles, fastest highest, so that failures and 100-fold outliers do not swamp the model."""
    ordered = np.sort(times)
    shares = (np.searchsorted(ordered, times, "left") + np.searchsorted(ordered, times, "right")) / (2 * len(times))
    quantile = NormalDist().inv_cdf
    scores = -np.array([quantile(share) for share in shares.tolist()])
    standardised: Floats = (scores - scores.mean()) / (scores.std() + 1e-12)
    return standardised


def _log_expected_improvement(gain: Floats, deviation: Floats) -> Floats:
    """A softplus with a Gaussian tail stands in for the exact form, which needs erf and underflows far out."""
    z = np.maximum(gain / deviation, -100)
    logarithm: Floats = np.log(deviation * np.logaddexp(0, 1.7 * z)) - 0.32 * np.minimum(z, 0) ** 2
    return logarithm
