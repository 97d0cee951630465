"""Finds the nodes that have an amount free, or the jobs that need no more, without visiting any."""

from bisect import bisect_left

_NO_PIECES = 1, 0, 0


class AmountIndex:
    """Bitsets of things, by their amount of one resource."""

    def __init__(self) -> None:
        # In ascending order, and beside each amount the things that have it.
        self._amounts: list[int] = []
        self._things: list[int] = []
        # By position in those lists.
        self._at_least: dict[int, int] = {}
        # The latest call of `pieces`, and its answer. A try asks the same several times.
        self._pieces = _NO_PIECES

    def flip(self, amount: int, bit: int) -> None:
        """Adds a thing at this amount, or removes it if it is there."""
        amounts, things = self._amounts, self._things
        position = bisect_left(amounts, amount)
        if position == len(amounts) or amounts[position] != amount:
            amounts.insert(position, amount)
            things.insert(position, bit)
        elif things[position] == bit:
            del amounts[position], things[position]
        else:
            things[position] ^= bit
        self._at_least.clear()
        self._pieces = _NO_PIECES

    def at_least(self, amount: float) -> int:
        position = bisect_left(self._amounts, amount)
        if (bits := self._at_least.get(position)) is None:
            # No thing has two amounts, so a sum is a union.
            bits = self._at_least[position] = sum(self._things[position:])
        return bits

    def most(self, among: int) -> int:
        """Returns the largest amount of any of these things."""
        pairs = zip(reversed(self._amounts), reversed(self._things), strict=True)
        return next(amount for amount, things in pairs if things & among)

    def each_from(self, amount: int) -> list[tuple[int, int]]:
        """Returns this amount and those above it, in ascending order, each with its things."""
        position = bisect_left(self._amounts, amount)
        return list(zip(self._amounts[position:], self._things[position:], strict=True))

    def pieces(self, among: int, size: int) -> int:
        """Counts how many pieces of this size those things hold."""
        if self._pieces[:2] != (size, among):
            counts = [n // size * (on & among).bit_count() for n, on in self.each_from(size)]
            self._pieces = size, among, sum(counts)
        return self._pieces[2]
