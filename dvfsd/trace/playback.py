"""Reading a trace, as GPUs that play it back.

A trace is a CSV file of recorded readings, with a row for each GPU at each poll. A `TraceGpu` gives them back
through the interface of a real GPU, so that the sampler and the policy run on it unchanged.
"""

import pickle
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile

from msgspec import Struct
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.base.tables import Row, read_table
from dvfsd.config.profiles import least_top_mhz
from dvfsd.gpu.nvml.facts import pcie_capacity_bytes_s
from dvfsd.gpu.records import Card, Counter, Gpm, Lever, Link, Sample, Setting, Traffic
from dvfsd.trace.cells import MAX_CLOCK_MHZ
from dvfsd.trace.columns import (
    CAP,
    CARD_FIELDS,
    FORMAT,
    GPM_SHARES,
    MAX_BYTES,
    SAMPLE_FIELDS,
    sample_of,
    stated_card,
)
from dvfsd.trace.smi_log import SMI_HEADER, as_trace_rows

MAX_GPUS = 64
MAX_TIME_S = 1e10  # This leaves room for times that are given as Unix time.

# Where a trace does not give a link's capacity, take an H100's. Too high a guess only understates traffic.
ASSUMED_CAPACITY_BYTES_S = {Link.PCIE: pcie_capacity_bytes_s(5, 16), Link.NVLINK: 450e9, Link.C2C: 450e9}
# A trace with no architecture column finds its family's profile by these parts of cards' names.
ARCHITECTURE_NAMES = {
    "blackwell": r"\b(G?B[123]00|RTX 50[5-9]0|Blackwell)\b",
    "ada": r"\b(L4|L20|L40S?|RTX 40[5-9]0|Ada)\b",
    "hopper": r"\b(G?H[128]00|H20)\b",
    "ampere": r"\b(A(100|800|30|40|10G?)|RTX 30[5-9]0|RTX A\d{4})\b",
    "turing": r"\b(T4|RTX 20[678]0|RTX 8000)\b",
    "volta": r"\b(V100S?|TITAN V)\b",
    "pascal": r"\b(P100|P40|GTX 10[5-8]0)\b",
}
# A trace does not list the card's clocks. They are assumed to be this far apart, from the top clock down to a
# sixth of it, which gives an H100's range of 345 to 1980 MHz.
CLOCK_STEP_MHZ = 15


class TraceGpu:
    """Answers with the latest row. Rates cover all rows since they were last read, as a card's would."""

    def __init__(self, card: Card) -> None:
        self.card = card
        self._t_s: float | None = None
        self._sample = Sample()
        self._gpm: list[tuple[float, Gpm]] = []
        self._nvlink: list[tuple[float, Traffic]] = []

    def advance(self, row: Row, t_s: float) -> None:
        if self._t_s is not None and t_s <= self._t_s:
            raise row.error("t_s", f"{t_s:g} does not follow {self._t_s:g}. Sort each GPU's rows by time")
        window_s = 1.0 if self._t_s is None else t_s - self._t_s
        self._t_s, self._sample = t_s, sample_of(row)
        if self._sample.gpm:
            self._gpm.append((window_s, self._sample.gpm))
        if self._sample.nvlink:
            self._nvlink.append((window_s, self._sample.nvlink))

    def read(self, counters: Set[Counter]) -> Sample:
        sample = self._sample
        gpm = nvlink = None
        if Counter.GPM in counters and self._gpm:
            gpm, self._gpm = _mean_gpm(self._gpm), []
        if Counter.NVLINK in counters and self._nvlink:
            nvlink, self._nvlink = _mean_traffic(self._nvlink), []
        return replace(
            sample,
            gpm=gpm,
            nvlink=nvlink,
            pcie=sample.pcie if Counter.PCIE in counters else None,
            energy_j=sample.energy_j if Counter.ENERGY in counters else None,
        )


class Moment(Struct, frozen=True):
    """One row. Its GPU answers with that row until the next moment is taken."""

    t_s: float
    gpu: TraceGpu
    setting: Setting


def play_trace(path: Path, remark: Callable[[str], None] = lambda sentence: None) -> Iterator[Moment]:
    """Play a trace or a log of nvidia-smi's. `remark` is told what the log lacks, once it has been read."""
    rows = read_table(path, kind="trace", required=["t_s"], max_bytes=MAX_BYTES, other=SMI_HEADER)
    if (first := next(rows, None)) is None:
        raise InputError(f"{path} has a header and no rows. Record the trace again.")
    rows = chain([first], rows)
    # A table with no such column is a log of nvidia-smi's.
    if "t_s" not in first.columns:
        rows = _with_top_clocks(as_trace_rows(first, rows, remark))
    gpus: dict[str, TraceGpu] = {}
    for row in rows:
        if (row.number("format") or FORMAT) > FORMAT:
            raise row.error("format", f"this dvfsd reads traces up to format {FORMAT}. Upgrade it")
        if len(row.cells) <= max(row.columns.values()):
            raise InputError(
                f"{path}, row {row.line} has fewer cells than the header. Complete or remove it."
            )
        t_s = row.number("t_s")
        if t_s is None or abs(t_s) > MAX_TIME_S:
            raise row.error("t_s", "the time is missing or impossible. Give it in seconds, or remove the row")
        key = row.text("uuid").casefold() or row.text("gpu")
        if key not in gpus:
            if len(gpus) == MAX_GPUS:
                raise row.error("uuid", f"a trace may hold at most {MAX_GPUS} GPUs. Split it")
            gpus[key] = TraceGpu(_card(row, len(gpus)))
        gpus[key].advance(row, t_s)
        yield Moment(t_s, gpus[key], Setting(cap_mhz=CAP.read(row)))


def _with_top_clocks(rows: Iterable[Row]) -> Iterator[Row]:
    """Fill in each card's top clock in every row. Only the whole log shows it, so the rows are spooled."""
    stated_mhz: dict[str, int] = {}
    shown_mhz: dict[str, int] = {}
    with TemporaryFile() as spool:
        count = 0
        for row in rows:
            count += 1
            pickle.dump((row.line, row.cells), spool)
            name, mhz = row.text("gpu_name"), SAMPLE_FIELDS["sm_mhz"].read(row) or 0
            if name not in shown_mhz and len(shown_mhz) == MAX_GPUS:
                raise row.error("name", f"a log may hold at most {MAX_GPUS} GPUs. Split it")
            shown_mhz[name] = max(shown_mhz.get(name, 0), mhz if mhz <= MAX_CLOCK_MHZ else 0)
            if top_mhz := CARD_FIELDS["max_sm_mhz"].read(row):
                stated_mhz[name] = top_mhz
        # Under a power limit, a card may never reach its top clock. So the highest clock shown is raised to
        # the lowest top clock in the card's family. A top clock that the log states overrides both.
        tops_mhz = {
            name: mhz and max(mhz, least_top_mhz(Card("", 0, name, _architecture_of(name))))
            for name, mhz in shown_mhz.items()
        } | stated_mhz
        spool.seek(0)
        for _ in range(count):
            line, cells = pickle.load(spool)
            position = row.columns["max_sm_mhz"]
            cells[position] = cells[position] or str(
                tops_mhz[replace(row, cells=cells).text("gpu_name")] or ""
            )
            yield replace(row, line=line, cells=cells)


def _architecture_of(name: str) -> str:
    families = (each for each, names in ARCHITECTURE_NAMES.items() if re.search(names, name, re.IGNORECASE))
    return next(families, "unknown")


def _card(row: Row, position: int) -> Card:
    """The card of a GPU's first row, with guesses for whatever the trace does not say."""
    card = stated_card(row)
    if not card.counters & {Counter.UTILIZATION, Counter.GPM}:
        raise InputError(f"{row.path} has no util_gpu_pct column, so its work cannot be classified. Add it.")
    name, top_mhz = card.name or "unknown card", card.max_sm_mhz
    capacities = {
        Link.PCIE: pcie_capacity_bytes_s(card.pcie_gen, card.pcie_width),
        **card.link_capacity_bytes_s,
    }
    return replace(
        card,
        uuid=card.uuid or f"trace-{position}",
        index=position if row.number("gpu") is None else card.index,
        name=name,
        architecture=card.architecture.lower() or _architecture_of(name),
        # The column may be there only because another GPU of the node has this counter.
        counters=card.counters if row.text("media_active") else card.counters - {Counter.MEDIA},
        clocks_mhz=tuple(range(top_mhz, top_mhz // 6, -CLOCK_STEP_MHZ))[::-1] if top_mhz else (),
        default_power_limit_w=card.default_power_limit_w or sample_of(row).power_limit_w,
        link_capacity_bytes_s={link: capacities.get(link) or ASSUMED_CAPACITY_BYTES_S[link] for link in Link},
        levers=(Lever.LOCKED_CLOCKS,) if top_mhz else (),
        no_lever_reason="" if top_mhz else "the trace lacks the card's clock, or its top clock",
    )


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    """The weighted mean of (weight, value) pairs. `statistics.fmean` takes weights only from Python 3.11."""
    return sum(weight * value for weight, value in weighted) / sum(weight for weight, _ in weighted)


def _mean_traffic(windows: Sequence[tuple[float, Traffic]]) -> Traffic:
    return Traffic(
        _mean([(window_s, traffic.tx_bytes_s) for window_s, traffic in windows]),
        _mean([(window_s, traffic.rx_bytes_s) for window_s, traffic in windows]),
    )


def _mean_gpm(windows: Sequence[tuple[float, Gpm]]) -> Gpm:
    shares = {
        name: _mean(known)
        for name in GPM_SHARES
        if (
            known := [(window_s, pct) for window_s, gpm in windows if (pct := getattr(gpm, name)) is not None]
        )
    }
    links: Mapping[Link, Traffic] = {
        link: _mean_traffic(rates)
        for link in Link
        if (rates := [(window_s, gpm.links[link]) for window_s, gpm in windows if link in gpm.links])
    }
    return Gpm(**shares, links=links)
