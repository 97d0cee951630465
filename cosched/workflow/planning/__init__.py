"""Chooses a machine for each task, a store for each generated file, and an order."""
