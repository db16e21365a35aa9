"""Runs real client applications through the proxy, against a scripted model, with no network."""
