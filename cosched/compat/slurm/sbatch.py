"""sbatch."""

from cosched.cli.submit import submit


def sbatch(argv: list[str]) -> int:
    return submit(argv, "sbatch")
