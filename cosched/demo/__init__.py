"""The demo: an MPI solver, a threaded job and a GPU job that share a cluster."""
