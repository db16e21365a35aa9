"""The parts of `test_soak.py`."""

import pytest

pytest.register_assert_rewrite(
    "soak.audit",
    "soak.counting",
    "soak.fleet",
    "soak.freezing",
    "soak.probes",
    "soak.resets",
    "soak.roaming",
    "soak.traffic",
    "soak.well_behaved",
)
