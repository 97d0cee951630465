"""What a period of a cluster's life, or of a simulation, comes to."""
