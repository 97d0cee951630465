"""A personal cluster inside a Slurm or PBS allocation.

`cosched up` reads the `grant`, writes a `claim` on its folder and leaves a `keeper` behind. The
keeper runs the daemon, and has the outer scheduler start a `pilot` on each node, which runs the
agent. Sockets and spools are on each node's own disk; only the queue and the logs are shared.
"""
