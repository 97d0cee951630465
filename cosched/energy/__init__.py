"""Models of GPU power and time. Only `power_fit` and `profile_fit` need the `predict` extra."""
