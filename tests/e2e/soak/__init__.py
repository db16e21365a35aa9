"""The parts of `test_soak.py`."""

import pytest

pytest.register_assert_rewrite(
    "soak.audit", "soak.counting", "soak.resets", "soak.fleet", "soak.roaming", "soak.traffic", "soak.well_behaved"
)
