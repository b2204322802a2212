"""Compare predictions, whose numbers may differ by rounding."""

import pytest


def approximately(value, tolerance=1e-5):
    """`value`, with each float in its lists and dicts replaced by one that equals its near neighbours."""
    if isinstance(value, dict):
        return {key: approximately(each, tolerance) for key, each in value.items()}
    if isinstance(value, list):
        return [approximately(each, tolerance) for each in value]
    return pytest.approx(value, abs=tolerance) if isinstance(value, float) else value
