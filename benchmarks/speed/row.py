"""One line of the speed table: a figure, what it is compared with, and its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    measure: str
    figure: float
    unit: str
    # A name, and its figure in the same unit. With one, the target is for the ratio to it.
    against: tuple[str, float] | None = None
    # With neither, the row only informs.
    at_most: float | None = None
    at_least: float | None = None

    @property
    def judged(self) -> float:
        return self.figure / self.against[1] if self.against else self.figure

    @property
    def met(self) -> bool | None:
        if self.at_most is not None:
            return self.judged <= self.at_most
        return None if self.at_least is None else self.judged >= self.at_least

    def cells(self) -> list[str]:
        """The measure, and then as in `HEADING`."""
        unit = "x" if self.against else self.unit
        bounds = (("≤", self.at_most), ("≥", self.at_least))
        return [
            self.measure,
            _amount(self.figure, self.unit),
            f"{self.against[0]}: {_amount(self.against[1], self.unit)}" if self.against else "",
            _amount(self.judged, unit) if self.against else "",
            "".join(f"{sign} {_amount(n, unit)}" for sign, n in bounds if n is not None),
            {True: "met", False: "short", None: ""}[self.met],
        ]


HEADING = ["cosched", "Against", "Ratio", "Target", ""]


def _amount(number: float, unit: str) -> str:
    digits = f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"
    return digits + unit if unit in ("", "x", "%") else f"{digits} {unit}"
