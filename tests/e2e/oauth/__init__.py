"""Tests of signing in to servers, with a real authorization server."""
