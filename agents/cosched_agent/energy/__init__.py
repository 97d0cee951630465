"""Each job's energy, and the power limits of its GPUs."""
