"""The MPI job: the demo's Poisson problem, solved a given number of times."""

import sys
import time

import numpy as np
from mpi4py import MPI

from cosched.demo.program import report
from cosched.demo.solver import TOLERANCE, Strip


def main(grid: int, solves: int) -> int:
    comm = MPI.COMM_WORLD
    # Each rank has a core, so it spins while it waits, as MPI programs do.
    strip = Strip(comm, grid, MPI.Request.Waitall)
    comm.Barrier()
    began = time.monotonic()
    errors = [np.abs(strip.solve()[0] - strip.exact).max() for _ in range(solves)]
    work_s = time.monotonic() - began
    verdicts = comm.gather(all(error <= TOLERANCE for error in errors))
    return report(all(verdicts), width=comm.size, work_s=work_s) if verdicts else 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
