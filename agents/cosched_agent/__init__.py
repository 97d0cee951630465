"""cosched-agent, which runs and confines jobs on a node."""
