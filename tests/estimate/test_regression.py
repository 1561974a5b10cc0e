"""The regression, against NumPy and against data whose truth is known."""

from random import Random
from statistics import fmean

import numpy as np
import pytest

from dvfsd.estimate.regression import Case, Normal, regress

WIDE = [Normal(0.0, 100.0)] * 2


def line(random, noise, count=40):
    return [Case([1.0, x], 2 + 3 * x + noise(), 1.0) for x in (random.random() for _ in range(count))]


def test_with_wide_priors_it_is_weighted_least_squares():
    random = Random(0)
    cases = [
        case._replace(size=random.uniform(0.5, 4)) for case in line(random, lambda: random.gauss(0, 0.1))
    ]
    scale = np.array([case.size for case in cases]) ** -0.5
    terms, targets = np.array([case.terms for case in cases]), np.array([case.target for case in cases])
    expected = np.linalg.lstsq(terms * scale[:, None], targets * scale, rcond=None)[0]
    assert regress(cases, WIDE, 0.1).weights == pytest.approx(expected, rel=1e-4)


def test_a_weight_that_no_case_bears_on_keeps_its_prior():
    fit = regress([Case([1.0, 0.0], 5.0, 1.0)] * 9, [Normal(0.0, 10.0), Normal(7.0, 0.5)], 0.01)
    assert (fit.value([0.0, 2.0]), fit.error([0.0, 2.0])) == pytest.approx((14.0, 1.0))
    assert fit.value([1.0, 0.0]) == pytest.approx(5.0, rel=1e-3)


@pytest.mark.parametrize("noise_sd", [0.03, 0.1, 0.3])
def test_two_standard_errors_mostly_cover_the_truth_whatever_scatter_was_assumed(noise_sd):
    def covers(seed):
        random = Random(seed)
        fit = regress(line(random, lambda: random.gauss(0, noise_sd)), WIDE, 0.1)
        return abs(fit.value([1.0, 0.5]) - 3.5) <= 2 * fit.error([1.0, 0.5])

    assert 0.8 < fmean(map(covers, range(200))) < 1
