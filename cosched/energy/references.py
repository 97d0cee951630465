"""What follows from other workloads' standings, each of which covers only some of the models."""

import math
from collections.abc import Sequence
from statistics import fmean

from cosched.energy.profiles import Reference, Standing

_MANY = 10


def contenders(references: Sequence[Reference], models: set[str]) -> set[str]:
    """A model is out if many workloads ran on all, and none found it fastest or most frugal."""
    known = models.intersection(model for reference in references for model in reference)
    whole = [reference for reference in references if reference.keys() >= known]
    if not known or len(whole) < _MANY:
        return models
    found = set()
    for reference in whole:
        found.add(min((reference[m].time_s, m) for m in known)[1])
        found.add(min((reference[m].time_s * reference[m].power_w, m) for m in known)[1])
    return found


def completed(references: Sequence[Reference]) -> list[Reference]:
    """Where one lacks a model, that compares with its others as it does on average."""
    models = sorted({model for reference in references for model in reference})
    if all(len(reference) == len(models) for reference in references):
        return list(references)
    logs = [
        [{m: math.log(reference[m][part]) for m in reference} for reference in references]
        for part in (0, 1)
    ]
    (time_rows, time_columns), (power_rows, power_columns) = map(_effects, logs)
    return [
        {
            model: reference.get(model)
            or Standing(
                math.exp(time + time_columns[model]), math.exp(power + power_columns[model])
            )
            for model in models
        }
        for reference, time, power in zip(references, time_rows, power_rows, strict=True)
    ]


def _effects(table: Sequence[dict[str, float]]) -> tuple[list[float], dict[str, float]]:
    """A number for each row and each column, whose sums come close to the cells."""
    columns = dict.fromkeys((name for row in table for name in row), 0.0)
    rows: list[float] = []
    for _ in range(4):
        rows = [sum([v - columns[name] for name, v in row.items()]) / len(row) for row in table]
        columns = {
            name: fmean(
                [row[name] - of for row, of in zip(table, rows, strict=True) if name in row]
            )
            for name in columns
        }
    return rows, columns
