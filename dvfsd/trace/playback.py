"""Reading a trace, as GPUs that play it back."""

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
from dvfsd.trace.columns import (
    COUNTER_COLUMNS,
    FORMAT,
    GPM_LINK_COLUMNS,
    GPM_SHARES,
    KILO,
    MAX_BYTES,
    MEBI,
    NVLINK_COLUMNS,
    PCIE_COLUMNS,
)
from dvfsd.trace.smi_log import SMI_HEADER, as_trace_rows

MAX_GPUS = 64
MAX_TIME_S = 1e10  # Leaves room for Unix time.
MAX_PROCESSES = 1024

# Where a trace does not give a link's capacity, take an H100's. Too high a guess only understates traffic.
ASSUMED_CAPACITY_BYTES_S = {Link.PCIE: pcie_capacity_bytes_s(5, 16), Link.NVLINK: 450e9, Link.C2C: 450e9}
# For a trace with no architecture column, so that it still finds its family's profile.
ARCHITECTURE_NAMES = {
    "blackwell": r"\b(G?B[123]00|RTX 50[5-9]0|Blackwell)\b",
    "ada": r"\b(L4|L20|L40S?|RTX 40[5-9]0|Ada)\b",
    "hopper": r"\b(G?H[128]00|H20)\b",
    "ampere": r"\b(A(100|800|30|40|10G?)|RTX 30[5-9]0|RTX A\d{4})\b",
    "turing": r"\b(T4|RTX 20[678]0|RTX 8000)\b",
    "volta": r"\b(V100S?|TITAN V)\b",
    "pascal": r"\b(P100|P40|GTX 10[5-8]0)\b",
}
CLOCK_STEP_MHZ = 15  # A trace does not list the card's clocks.
MAX_CLOCK_MHZ = 10_000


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
        self._t_s, self._sample = t_s, _sample(row)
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
        yield Moment(t_s, gpus[key], Setting(cap_mhz=_clock(row, "cap_mhz")))


def _with_top_clocks(rows: Iterable[Row]) -> Iterator[Row]:
    """Give each model of card its top clock in every row. Only the whole log shows it, so the rows wait."""
    stated_mhz: dict[str, int] = {}
    shown_mhz: dict[str, int] = {}
    with TemporaryFile() as spool:
        count = 0
        for row in rows:
            count += 1
            pickle.dump((row.line, row.cells), spool)
            name, mhz = row.text("gpu_name"), _integer(row, "sm_mhz") or 0
            if name not in shown_mhz and len(shown_mhz) == MAX_GPUS:
                raise row.error("name", f"a log may hold at most {MAX_GPUS} GPUs. Split it")
            shown_mhz[name] = max(shown_mhz.get(name, 0), mhz if mhz <= MAX_CLOCK_MHZ else 0)
            if top_mhz := _clock(row, "max_sm_mhz"):
                stated_mhz[name] = top_mhz
        # Under a power limit, a card may never reach its top clock.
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
    counters = {counter for counter, names in COUNTER_COLUMNS.items() if row.columns.keys() & set(names)}
    if not counters & {Counter.UTILIZATION, Counter.GPM}:
        raise InputError(f"{row.path} has no util_gpu_pct column, so its work cannot be classified. Add it.")
    if not row.text("media_active"):
        counters.discard(Counter.MEDIA)  # Another GPU of the node may have what this one lacks.
    top_mhz = _clock(row, "max_sm_mhz")
    limit_mw = row.number("default_power_limit_mw") or row.number("power_limit_mw")
    capacities = {
        Link.PCIE: pcie_capacity_bytes_s(_integer(row, "pcie_gen"), _integer(row, "pcie_width")),
        Link.NVLINK: (row.number("nvlink_capacity_kb_s") or 0) * KILO,
        Link.C2C: (row.number("c2c_capacity_kb_s") or 0) * KILO,
    }
    index = _integer(row, "gpu")
    name = row.text("gpu_name") or "unknown card"
    return Card(
        uuid=row.text("uuid") or f"trace-{position}",
        index=position if index is None else index,
        name=name,
        architecture=row.text("architecture").lower() or _architecture_of(name),
        simulated=bool(_flag(row, "simulated")),
        counters=frozenset(counters),
        clocks_mhz=tuple(range(top_mhz, top_mhz // 6, -CLOCK_STEP_MHZ))[::-1] if top_mhz else (),
        max_sm_mhz=top_mhz,
        default_power_limit_w=limit_mw and limit_mw / KILO,
        link_capacity_bytes_s={link: capacities[link] or ASSUMED_CAPACITY_BYTES_S[link] for link in Link},
        levers=(Lever.LOCKED_CLOCKS,) if top_mhz else (),
        no_lever_reason="" if top_mhz else "the trace lacks the card's clock, or its top clock",
    )


def _sample(row: Row) -> Sample:
    processes = _integer(row, "processes")
    shares = {name: row.number(f"gpm_{name}") for name in GPM_SHARES}
    links = {link: rate for link, pair in GPM_LINK_COLUMNS.items() if (rate := _traffic(row, pair, MEBI))}
    return Sample(
        util_gpu_pct=row.number("util_gpu_pct"),
        util_mem_pct=row.number("util_mem_pct"),
        sm_mhz=_integer(row, "sm_mhz"),
        mem_mhz=_integer(row, "mem_mhz"),
        power_w=_thousandths(row, "power_mw"),
        power_instant_w=_thousandths(row, "power_instant_mw"),
        event_reasons=_integer(row, "event_reasons"),
        temp_c=row.number("temp_c"),
        power_limit_w=_thousandths(row, "power_limit_mw"),
        # A trace only counts processes, so they get made-up ids.
        pids=tuple(range(1, processes + 1))
        if processes is not None and 0 <= processes <= MAX_PROCESSES
        else None,
        graphics=bool(_flag(row, "graphics")),
        media_active=_flag(row, "media_active"),
        # A spreadsheet rounds a long count to 1.23457E+11, and integrated power is truer than that.
        energy_j=None if "e+" in row.text("energy_mj").lower() else _thousandths(row, "energy_mj"),
        pcie=_traffic(row, PCIE_COLUMNS, KILO),
        nvlink=_traffic(row, NVLINK_COLUMNS, KILO),
        gpm=Gpm(**shares, links=links) if links or set(shares.values()) != {None} else None,
    )


def _integer(row: Row, column: str) -> int | None:
    value = row.number(column)
    return None if value is None else round(value)


def _clock(row: Row, column: str) -> int | None:
    mhz = _integer(row, column)
    if mhz is not None and not 0 < mhz <= MAX_CLOCK_MHZ:
        raise row.error(column, f"no GPU runs at {mhz:g} MHz. Give the clock in MHz, or leave it empty")
    return mhz


def _thousandths(row: Row, column: str) -> float | None:
    value = row.number(column)
    return None if value is None else value / KILO


def _flag(row: Row, column: str) -> bool | None:
    word = {"true": True, "false": False}.get(row.text(column).lower())
    if word is not None:
        return word
    value = row.number(column)
    return None if value is None else bool(value)


def _traffic(row: Row, columns: tuple[str, str], unit_bytes: float) -> Traffic | None:
    tx, rx = map(row.number, columns)
    return None if tx is None or rx is None else Traffic(tx * unit_bytes, rx * unit_bytes)


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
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
