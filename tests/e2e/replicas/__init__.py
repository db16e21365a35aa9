"""Tests of several proxies that act as one, and of the state that they share."""
