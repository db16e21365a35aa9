"""Tests of the Helm chart, and of the proxy in a container and a pod."""
