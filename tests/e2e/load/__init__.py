"""Peers and gauges for loading the proxy. The peers speak only as much HTTP as it does, so that they cost little."""
