"""A personal cluster: a daemon and agents on this machine, for one user, in one folder."""
