"""The Python API. `cosched` exports its public names, and no internal type appears in them."""
