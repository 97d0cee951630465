"""Predictions of runtime, from history and from sample runs."""
