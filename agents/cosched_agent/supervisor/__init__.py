"""The supervisor: one process for each attempt on a node, which outlives the agent.

This is the code that runs as root beside a job. It imports only the standard library, stays
outside the job's cgroup, and drops privileges before it touches any path of the user's.
"""
