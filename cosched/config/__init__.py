"""Configuration files: what they may hold, and reading and writing them."""
