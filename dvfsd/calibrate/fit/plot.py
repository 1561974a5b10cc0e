"""A plot of fitted energy and time against the clock. It needs matplotlib, an optional dependency."""

import io

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from dvfsd.calibrate.fit.curves import Fit, saving
from dvfsd.config.curves import point_at
from dvfsd.config.records import WorkClass

# These are from Okabe and Ito's palette, which most colour-blind readers can tell apart.
COLOURS = {
    WorkClass.COMPUTE: "#D55E00",
    WorkClass.MEMORY: "#0072B2",
    WorkClass.COMMUNICATION: "#009E73",
    WorkClass.IDLE: "#777777",
    WorkClass.UNKNOWN: "#CC79A7",
}


def plot_png(fit: Fit, title: str) -> bytes:
    figure = Figure(figsize=(11, 4.6), dpi=110, layout="constrained")
    figure.suptitle(title, parse_math=False)
    energy, time = figure.subplots(1, 2, sharex=True)
    drawn = []
    for work_class, fitted in fit.classes.items():
        if fitted.curve in drawn:  # `unknown` repeats `compute` when it has no workload of its own.
            continue
        drawn.append(fitted.curve)
        colour, lowest = COLOURS[work_class], point_at(fitted.curve, fitted.min_mhz)
        clocks_mhz = [point.sm_mhz for point in fitted.curve]
        label = f"{work_class.value}: {saving(lowest):.0%} less at {lowest.sm_mhz} MHz"
        energy.plot(
            clocks_mhz, [1 - saving(point) for point in fitted.curve], ".-", color=colour, label=label
        )
        energy.plot(lowest.sm_mhz, 1 - saving(lowest), "o", color=colour, markersize=11, fillstyle="none")
        if work_class is not WorkClass.IDLE:
            time.plot(clocks_mhz, [point.relative_time for point in fitted.curve], ".-", color=colour)
            time.plot(lowest.sm_mhz, lowest.relative_time, "o", color=colour, markersize=11, fillstyle="none")
    for axes, quantity in ((energy, "GPU energy"), (time, "Time")):
        axes.set(xlabel="SM clock (MHz)", title=f"{quantity} for the same work, against full speed")
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(drawn), frameon=False, fontsize="small")
    image = io.BytesIO()
    figure.savefig(image, format="png")
    return image.getvalue()
