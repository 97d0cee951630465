"""Made-up measurements: a fast GPU, a frugal one that is nearly as fast, and a slow one."""

from cosched.energy.measurements import Measurements
from cosched.energy.profiles import Run

RANGE_W = (100, 300)
# The time, and the power as a share of the fast one's.
MODELS = {"Fast": (1.0, 1.0), "Frugal": (1.05, 0.6), "Slow": (3.0, 0.5)}


def run(model, limit_w=None, size_s=1000, draw_w=280):
    time, share = MODELS[model]
    full_w = share * draw_w
    power_w = min(full_w, limit_w or full_w)
    return Run(model, limit_w, size_s * time * (full_w / power_w) ** 0.4, power_w)


def measurements(workloads=4):
    limits_w = [*range(*RANGE_W, 25), None]
    by_workload = {
        f"w{n}": [run(m, w, 100 * (n + 1), 290 - 10 * n) for m in MODELS for w in limits_w]
        for n in range(workloads)
    }
    return Measurements(by_workload, dict.fromkeys(MODELS, RANGE_W))
