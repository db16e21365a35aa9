"""Tests of metrics, alerts and traces."""
