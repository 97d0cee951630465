"""Replays a workload through the same core that the daemon drives."""
