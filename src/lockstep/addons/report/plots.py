"""Charts, as SVG. Labels are drawn as they are written, never as mathematics."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.ticker import MaxNLocator, PercentFormatter

BLUE, ORANGE, GREY = "#2563a8", "#d9730d", "#9aa3ad"
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.prop_cycle": cycler(color=[BLUE, ORANGE, "#2f8f5b", "#8a4fb0", GREY]),
    "legend.frameon": False,
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "lockstep",
}

Series = Mapping[str, Sequence[tuple[float, float]]]


@contextmanager
def chart(output: Any, width: float = 4.8, height: float = 2.7, kind: str = "svg") -> Iterator[Any]:
    """Yields the axes, and saves the figure to `output`, a path or a file."""
    with matplotlib.rc_context(STYLE), warnings.catch_warnings(action="ignore"):  # of glyphs that the browser has
        figure = Figure(figsize=(width, height), dpi=150, layout="constrained")
        yield figure.subplots()
        figure.savefig(output, format=kind, metadata={"Date": None} if kind == "svg" else None)


def curves(title: str, series: Series, saved_step: int) -> bytes:
    svg = io.BytesIO()
    with chart(svg) as axes:
        axes.figure.set_layout_engine(None)  # fitting the margins would double the time, for every task
        axes.figure.subplots_adjust(0.13, 0.17, 0.97, 0.89)
        for name, points in series.items():
            if points:
                axes.plot(*zip(*points, strict=True), label=name, marker="o" if len(points) < 40 else "", markersize=3)
        axes.axvline(saved_step, color=GREY, linestyle=":", label="saved model")
        axes.set(title=title, xlabel="step", xlim=(0, None))
        axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
        axes.legend()
    return svg.getvalue()


def paired_bars(title: str, names: Sequence[str], series: Mapping[str, Sequence[float]]) -> bytes:
    svg = io.BytesIO()
    with chart(svg, height=1.2 + 0.4 * len(names)) as axes:
        for shift, color, (label, values) in zip((-0.2, 0.2), (GREY, BLUE), series.items(), strict=True):
            bars = axes.barh([row + shift for row in range(len(names))], values, 0.38, label=label, color=color)
            axes.bar_label(bars, fmt="{:.1%}", padding=2)
        axes.set(title=title, yticks=range(len(names)), yticklabels=names, xticks=[], xmargin=0.15)
        axes.spines["bottom"].set_visible(False)
        axes.invert_yaxis()
        axes.figure.legend(loc="outside lower center", ncols=2)
    return svg.getvalue()


def accuracy_by_share(points: Sequence[tuple[float, float]], chosen: tuple[float, float] | None) -> bytes:
    """`points` are (share answered, accuracy of those answers). `chosen` is where the model abstains."""
    svg = io.BytesIO()
    with chart(svg) as axes:
        axes.figure.set_layout_engine(None)
        axes.figure.subplots_adjust(0.18, 0.17, 0.97, 0.95)
        axes.plot(*zip(*points, strict=True))
        if chosen:
            axes.plot(*chosen, "o", color=ORANGE, label="with the saved threshold")
            axes.legend(loc="lower left")
        axes.set(xlabel="share of the rows answered, surest first", ylabel="accuracy of the answers", xlim=(0, 1.02))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(PercentFormatter(1))
    return svg.getvalue()
