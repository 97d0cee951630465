"""Elastic pools: nodes that the daemon starts for waiting work, and stops when they idle."""
