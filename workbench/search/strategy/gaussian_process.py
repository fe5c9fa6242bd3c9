"""The default sampler's Gaussian processes, on scikit-learn. Import this late, as that takes a second.

`known` and `unknown` are feature vectors (see space/encoding.py) of configurations with and without a time.
"""

from typing import Literal

import numpy as np
import sklearn
from scipy.spatial.distance import cdist
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Kernel
from threadpoolctl import ThreadpoolController

from workbench.search.space.encoding import Array

DECAY = 3.0  # configurations that differ in every knob have a correlation of about exp(-DECAY)
MAX_POINTS = 150  # a fit takes cubic time, so a long search keeps its best points and a sample of the rest

# In standard deviations of the normal scores of the times' ranks.
RANK_NOISE = 0.3  # of measured times
PREDICTED_RANK_NOISE = 0.1
PESSIMISM = 0.7  # how much slower than the known points a wary prior expects the others to be
ROUND_BONUS = 0.1  # for each knob that is a power of two
INTERACTION = 10  # the variance of the terms in two knobs, and of those in three

INITIAL_DRAWS = 20  # random points, of which the most remote becomes the next of the initial design
ROUND_ODDS = 1.5  # the logarithm of how much likelier a power of two is to be among them
VOTE_DECAY = 4 * DECAY  # legality changes over shorter distances than time does

# What is believed of the cost model before any measurement, as standard deviations of log(measured time).
OFFSET_ERROR = 1.0  # the same for all configurations
SLOPE_ERROR = 0.3  # in proportion to log(predicted time)
LOCAL_ERROR = 0.2  # shared by like configurations
TIMING_NOISE = 0.02

# The prior of the acquisition function. "wary" expects untried regions to be slow, which suits costly
# measurements. For cheap predictions, "local" is neutral, and "global" adds a trend across the whole space.
Prior = Literal["wary", "local", "global"]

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
        covariance = self.scale**2 * np.exp(-DECAY * cdist(X[:, spatial], Y[:, spatial], "cityblock"))
        if self.trend:
            covariance += self.trend**2 * np.outer(X[:, -1], Y[:, -1])
        covariance += self.offset**2
        return covariance

    def diag(self, X: Array) -> Array:
        return self.scale**2 + self.offset**2 + (self.trend * X[:, -1]) ** 2

    def is_stationary(self) -> bool:
        return not self.trend


def _cubic_covariance(reach: float) -> Kernel:
    """A cubic polynomial covariance, since time often depends on a product of knobs, such as block size.

    The points lie round the origin, at a squared distance of `reach` at most.
    """
    one, weight, scale = (ConstantKernel(value, "fixed") for value in (1, INTERACTION, 1 / reach))
    linear = scale * DotProduct(0, "fixed")
    return linear * (one + weight * linear * (one + linear))


def initial_design_scores(known: Array, unknown: Array, roundness: Array, rng: np.random.Generator) -> Array:
    """Score a few random points by distance from the known ones. Scoring all would pick only corners."""
    drawn = np.argsort(-(ROUND_ODDS * roundness + rng.gumbel(size=len(unknown))))[:INITIAL_DRAWS]
    scores = np.zeros(len(unknown))
    scores[drawn] = 1 / (1 + ExponentialCovariance()(unknown[drawn], known).sum(axis=1))
    return scores


def acquisition(
    known: Array, times: Array, unknown: Array, roundness: Array, rng: np.random.Generator, prior: Prior
) -> Array:
    """The expected improvement at each unknown point. It is fitted to ranks, so outliers do no harm."""
    scores = ndtri((rankdata(times) - 0.5) / len(times))
    kernel: Kernel = ExponentialCovariance(offset=1)
    noise = PREDICTED_RANK_NOISE
    if prior == "wary":
        # The known points were picked as promising, so one far from them all is likely to be slower.
        scores, kernel, noise = scores - PESSIMISM, ExponentialCovariance(), RANK_NOISE
    elif prior == "global":
        points = np.vstack([known, unknown])
        half = np.ptp(points, axis=0) / 2
        centre = points.min(axis=0) + half
        known, unknown = known - centre, unknown - centre
        kernel += _cubic_covariance(float(half @ half) or 1.0)
    subset = _training_subset(times, rng)
    mean, deviation = _regress(kernel, noise, known[subset], scores[subset], unknown)
    gain = expected_improvement(scores.min(), mean - ROUND_BONUS * roundness, deviation)
    return gain * rng.uniform(1, 1 + 1e-6, len(gain))  # ties fall at random


def correct_predictions(
    known: Array, times: Array, predicted: Array, unknown: Array, to_correct: Array, rng: np.random.Generator
) -> tuple[Array, Array]:
    """The mean and deviation of log(time) at the unknown points, whose predictions are `to_correct`.

    A Gaussian process learns the cost model's error, log(times / predicted), from the known points.
    """
    errors = np.log(times / predicted)
    usual = np.median(errors[np.isfinite(errors)]) if np.isfinite(errors).any() else 0.0
    errors = np.clip(errors - usual, -1, 1)  # a failure or a wild miss should not drown the rest
    centre, subset = np.log(predicted.min()), _training_subset(times, rng)
    mean, deviation = _regress(
        ExponentialCovariance(max(LOCAL_ERROR, errors.std()), OFFSET_ERROR, SLOPE_ERROR),
        TIMING_NOISE,
        np.column_stack([known, np.log(predicted) - centre])[subset],
        errors[subset],
        np.column_stack([unknown, np.log(to_correct) - centre]),
    )
    return np.log(to_correct) + usual + mean, deviation


def expected_improvement(best: float, mean: Array, deviation: Array) -> Array:
    """The expected amount by which a normal variable falls below `best`."""
    z = (best - mean) / np.maximum(deviation, 1e-9)
    return deviation * (z * ndtr(z) + np.exp(-z * z / 2) / np.sqrt(2 * np.pi))


def feasibility(useful: Array, useless: Array, unknown: Array, usual: float) -> Array:
    """The chance that each unknown point is legal and new, by a distance-weighted vote of earlier points.

    `useful` points became candidates and `useless` ones were rejected. Far from both, the chance is `usual`.
    """
    distances = (cdist(unknown, points, "cityblock") for points in (useful, useless))
    votes = [np.exp(-VOTE_DECAY * distance).sum(axis=1) for distance in distances]
    doubt = np.exp(-DECAY)
    return (votes[0] + doubt * usual) / (votes[0] + votes[1] + doubt)


def _regress(kernel: Kernel, noise: float, known: Array, y: Array, unknown: Array) -> tuple[Array, Array]:
    """Fit a Gaussian process to `y`, and give its mean and standard deviation at the unknown points."""
    # The matrices are small, so BLAS's threads would only compete with the compiler's.
    with (
        _THREADS.limit(limits=1, user_api="blas"),
        sklearn.config_context(assume_finite=True, skip_parameter_validation=True),
    ):
        process = GaussianProcessRegressor(kernel, alpha=noise**2, optimizer=None).fit(known, y)
        return process.predict(unknown, return_std=True)


def _training_subset(times: Array, rng: np.random.Generator) -> Array:
    order = np.argsort(times, kind="stable")
    if len(order) <= MAX_POINTS:
        return order
    best, rest = np.split(order, [MAX_POINTS // 2])
    return np.concatenate([best, rng.choice(rest, MAX_POINTS - len(best), replace=False)])
