"""Measures of a wearer's score, by name, as the table of measures computes them."""

from heads.scores.forecast import Forecast
from heads.scores.measure import Kind
from heads.scores.measures import compute, measure_named, of_kind


def event_measures(truth, q, thresholds, resamples):
    """At these thresholds, or with None at those of the other conversations."""
    return compute(of_kind(Kind.EVENTS), Forecast(truth, q, resamples, thresholds))


def at_thresholds(truth, q, thresholds, resamples):
    """With one value for each resample."""
    return {name: values.ravel() for name, values in event_measures(truth, q, thresholds, resamples).items()}


def boundary_measures(truth, q, resamples):
    return compute(map(measure_named, ["onset_ap", "offset_ap"]), Forecast(truth, q, resamples))
