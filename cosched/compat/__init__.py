"""Other schedulers' commands, as thin skins on the client."""

# Each command is the function of its name in this module.
COMMANDS = dict.fromkeys(("qsub", "qstat", "qdel"), "cosched.compat.pbs")
