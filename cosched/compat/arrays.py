"""An array's tasks as sets of indices, so that a million that wait cost one row."""

import re
from collections.abc import Iterator


def index_runs(bitset: bytes) -> Iterator[range]:
    """Each stretch of ones in a little-endian bitset."""
    digits = bin(int.from_bytes(bitset, "little"))[:1:-1]
    return (range(*ones.span()) for ones in re.finditer("1+", digits))


def indices(bitset: bytes) -> Iterator[int]:
    return (index for run in index_runs(bitset) for index in run)


def format_indices(bitset: bytes) -> str:
    return ",".join(f"{r[0]}-{r[-1]}" if r[1:] else str(r[0]) for r in index_runs(bitset))


def read_indices(text: str) -> Iterator[int]:
    """Reads `1-5,7`, as a submit would."""
    from cosched.jobscript.values import array

    bits = array(text).indices()
    return indices(bits.to_bytes(bits.bit_length() // 8 + 1, "little"))
