"""Runs a workflow as jobs, and takes it up again where it stopped."""
