"""The results as bars, one panel a figure."""

from pathlib import Path

import on_cosched
import scene
from matplotlib import rc_context
from matplotlib.figure import Figure
from results import Results

_PANELS = {
    "cores_in_use": (f"Cores in use, of {scene.CORES}", "{:g}"),
    "gpu_wait_s": ("The GPU job's wait", "{:.2f} s"),
    "paused_s": ("CPU jobs paused for", "{:.1f} s"),
    "all_done_s": ("All work done after", "{:.1f} s"),
}


def draw(results: Results, path: Path) -> None:
    setups = list(results.trials)
    colours = ["#0b6fb8" if setup == on_cosched.SETUP else "#9aa3ab" for setup in setups]
    chart = Figure(figsize=(9.5, 2.3), layout="constrained")
    panels = chart.subplots(1, len(_PANELS), sharey=True)
    for panel, (figure, (title, form)) in zip(panels, _PANELS.items(), strict=True):
        values = [results.median(setup, figure) for setup in setups]
        panel.bar_label(panel.barh(setups, values, 0.65, color=colours), fmt=form, padding=3)
        panel.set_title(title, loc="left", fontsize=11)
        panel.set(xticks=[], xlim=(0, 1.35 * max(values) or 1))
        panel.spines[["top", "right", "bottom"]].set_visible(False)
        panel.tick_params(left=False)
    panels[0].invert_yaxis()
    chart.supxlabel(
        f"Medians on one emulated node of {scene.CORES} cores and {scene.GPUS} GPUs; "
        f"Slurm {results.slurm_version}. More cores in use is better; elsewhere, less is.",
        fontsize=9,
        color="#555555",
    )
    # Text as text keeps the file small, and fixed ids keep its diffs so.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "stranding"}):
        chart.savefig(path, metadata={"Date": None})
