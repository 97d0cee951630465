"""Graphs of tasks that pass files: read, planned and run. All of it is a client of the daemon."""
