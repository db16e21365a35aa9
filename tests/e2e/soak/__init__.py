"""The soaks, and their clients, faults and audits."""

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
