"""Tests of the protocol: the conformance suite, and the official SDKs on both sides of the proxy."""
