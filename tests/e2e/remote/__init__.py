"""Tests of remote servers that roll their replicas, move or close idle connections."""

import pytest

pytest.register_assert_rewrite("remote.callers")
