"""Tests of the status page, in Chromium."""
