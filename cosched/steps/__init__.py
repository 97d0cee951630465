"""Job steps: `cosched run`, srun, pbsdsh and interactive jobs.

The command that a user types asks the daemon to start one `server` on each node, as the user and
inside the job. The servers connect back to it, and from then on need no daemon or agent.
"""
