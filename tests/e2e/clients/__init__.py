"""Tests with real client applications and agent frameworks."""
