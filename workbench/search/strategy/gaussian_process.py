"""The Gaussian processes behind the default sampler. It imports them on first use, as that takes a second."""

from __future__ import annotations

from typing import Literal

import numpy as np
import sklearn
from scipy.spatial.distance import cdist
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import Kernel
from threadpoolctl import ThreadpoolController

from workbench.search.space.encoding import Array

DECAY = 3.0  # configurations that differ in every knob have a correlation of about exp(-DECAY)
MAX_POINTS = 150  # a fit takes cubic time, so a long search keeps its best points and a sample of the rest

# In standard deviations of the scores that stand for the times' ranks.
RANK_NOISE = 0.3
PREDICTED_RANK_NOISE = 0.1
PESSIMISM = 0.7
ROUND_BONUS = 0.1  # for each knob that is a power of two
INTERACTION = 10  # the variance of the terms in two knobs, and of those in three

CONTESTANTS = 20  # for each of the first points
ROUND_ODDS = 1.5  # the logarithm of how much likelier a power of two is to be among them

# What is believed of the cost model before any measurement, as standard deviations of log(measured time).
OFFSET_ERROR = 1.0  # the same for all configurations
SLOPE_ERROR = 0.3  # in proportion to log(predicted time)
LOCAL_ERROR = 0.2  # shared by like configurations
TIMING_NOISE = 0.02

# A measurement is dear, so it calls for a "wary" guess. Predictions can afford to follow a "local" likeness
# wherever it leads, or a "global" trend to the far ends of the space.
Outlook = Literal["wary", "local", "global"]

_THREADS = ThreadpoolController()


class ExponentialCovariance(Kernel):
    """Falls off exponentially with the L1 distance: times have cliffs, which a smooth kernel would blur.

    With a `trend`, the last coordinate is no part of the distance, and the function is linear in it.
    """

    def __init__(self, scale: float = 1.0, offset: float = 0.0, trend: float = 0.0) -> None:
        self.scale, self.offset, self.trend = scale, offset, trend

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Array:
        Y = X if Y is None else Y
        spatial = slice(-1 if self.trend else None)
        likeness = self.scale**2 * np.exp(-DECAY * cdist(X[:, spatial], Y[:, spatial], "cityblock"))
        if self.trend:
            likeness += self.trend**2 * np.outer(X[:, -1], Y[:, -1])
        likeness += self.offset**2
        return likeness

    def diag(self, X: Array) -> Array:
        return self.scale**2 + self.offset**2 + (self.trend * X[:, -1]) ** 2

    def is_stationary(self) -> bool:
        return not self.trend


class Interactions(Kernel):
    """A cubic polynomial. What counts is often a product of knobs, such as the threads of a block.

    The points lie round `centre`, at a squared distance of `reach` at most.
    """

    def __init__(self, centre: Array, reach: float) -> None:
        self.centre, self.reach = centre, reach

    def __call__(self, X: Array, Y: Array | None = None, eval_gradient: bool = False) -> Array:
        return self._of((X - self.centre) @ ((X if Y is None else Y) - self.centre).T)

    def diag(self, X: Array) -> Array:
        return self._of(np.square(X - self.centre).sum(axis=1))

    def is_stationary(self) -> bool:
        return False

    def _of(self, products: Array) -> Array:
        agreement = products / self.reach
        return agreement * (1 + INTERACTION * agreement * (1 + agreement))


def novelty(known: Array, unknown: Array, roundness: Array, rng: np.random.Generator) -> Array:
    """How unlike the known points a few random unknown ones are. Scoring all would pick only corners."""
    drawn = np.argsort(-(ROUND_ODDS * roundness + rng.gumbel(size=len(unknown))))[:CONTESTANTS]
    scores = np.zeros(len(unknown))
    scores[drawn] = 1 / (1 + ExponentialCovariance()(unknown[drawn], known).sum(axis=1))
    return scores


def acquisition(
    known: Array, times: Array, unknown: Array, roundness: Array, rng: np.random.Generator, outlook: Outlook
) -> Array:
    """The expected improvement at each unknown point. Only the times' ranks count, so outliers do no harm."""
    scores = ndtri((rankdata(times) - 0.5) / len(times))
    kernel: Kernel = ExponentialCovariance(offset=1)
    noise = PREDICTED_RANK_NOISE
    if outlook == "wary":
        # The known points were picked as promising, so one far from them all is likely to be slower.
        scores, kernel, noise = scores - PESSIMISM, ExponentialCovariance(), RANK_NOISE
    elif outlook == "global":
        points = np.vstack([known, unknown])
        half = np.ptp(points, axis=0) / 2
        kernel += Interactions(points.min(axis=0) + half, float(half @ half) or 1.0)
    kept = _kept(times, rng)
    mean, deviation = _regress(kernel, noise, known[kept], scores[kept], unknown)
    gain = expected_improvement(scores.min(), mean - ROUND_BONUS * roundness, deviation)
    return gain * rng.uniform(1, 1 + 1e-6, len(gain))  # ties fall at random


def correct_predictions(
    known: Array, times: Array, predicted: Array, unknown: Array, to_correct: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The mean and deviation of log(time) at the unknown points, from how far off the known ones were."""
    errors = np.log(times / predicted)
    usual = np.median(errors[np.isfinite(errors)]) if np.isfinite(errors).any() else 0.0
    errors = np.clip(errors - usual, -1, 1)  # a failure or a wild miss should not drown the rest
    centre, kept = np.log(predicted.min()), _kept(times, rng)
    mean, deviation = _regress(
        ExponentialCovariance(max(LOCAL_ERROR, errors.std()), OFFSET_ERROR, SLOPE_ERROR),
        TIMING_NOISE,
        np.column_stack([known, np.log(predicted) - centre])[kept],
        errors[kept],
        np.column_stack([unknown, np.log(to_correct) - centre]),
    )
    return np.log(to_correct) + usual + mean, deviation


def expected_improvement(best: float, mean: Array, deviation: Array) -> Array:
    z = (best - mean) / np.maximum(deviation, 1e-9)
    return deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))


def chance_of_use(useful: Array, useless: Array, unknown: Array, usual: float) -> Array:
    """How likely each unknown point is to be legal and new, by a vote in which near points count most.

    Far from all of them, the chance is the `usual` one.
    """
    votes = [
        np.exp(-4 * DECAY * cdist(unknown, points, "cityblock")).sum(axis=1) for points in (useful, useless)
    ]
    doubt = np.exp(-DECAY)
    return (votes[0] + doubt * usual) / (votes[0] + votes[1] + doubt)


def _regress(
    kernel: Kernel, noise: float, known: Array, values: Array, unknown: Array
) -> tuple[Array, Array]:
    # The matrices are small, so BLAS's threads would only compete with the compiler's.
    with (
        _THREADS.limit(limits=1, user_api="blas"),
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
    ):
        process = GaussianProcessRegressor(kernel, alpha=noise**2, optimizer=None).fit(known, values)
        return process.predict(unknown, return_std=True)


def _kept(times: Array, rng: np.random.Generator) -> Array:
    order = np.argsort(times, kind="stable")
    if len(order) <= MAX_POINTS:
        return order
    best, rest = np.split(order, [MAX_POINTS // 2])
    return np.concatenate([best, rng.choice(rest, MAX_POINTS - len(best), replace=False)])
