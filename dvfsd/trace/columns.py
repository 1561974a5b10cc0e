"""The columns of a trace, and how readings are written to them."""

from collections.abc import Sequence

from dvfsd.base.tables import spreadsheet_text
from dvfsd.gpu.records import Card, Counter, Gpm, Link, Sample

FORMAT = 1
MAX_BYTES = 128 * 2**20  # About 4 hours of an 8-GPU node.
KILO = 1e3
MEBI = 2**20

GPM_SHARES = tuple(name for name in Gpm.__struct_fields__ if name.endswith("_pct"))


def _pair(prefix: str, unit: str) -> tuple[str, str]:
    return f"{prefix}_tx_{unit}", f"{prefix}_rx_{unit}"


PCIE_COLUMNS = _pair("pcie", "kb_s")
NVLINK_COLUMNS = _pair("nvlink", "kb_s")
GPM_LINK_COLUMNS = {link: _pair(f"gpm_{link.value}", "mib_s") for link in Link}
COUNTER_COLUMNS = {
    Counter.UTILIZATION: ("util_gpu_pct", "util_mem_pct"),
    Counter.CLOCKS: ("sm_mhz", "mem_mhz"),
    Counter.POWER: ("power_mw", "power_instant_mw"),
    Counter.ENERGY: ("energy_mj",),
    Counter.TEMPERATURE: ("temp_c",),
    Counter.EVENT_REASONS: ("event_reasons",),
    Counter.PROCESSES: ("processes", "graphics"),
    Counter.MEDIA: ("media_active",),
    Counter.POWER_LIMIT: ("power_limit_mw",),
    Counter.PCIE: PCIE_COLUMNS,
    Counter.NVLINK: NVLINK_COLUMNS,
    Counter.GPM: (
        *(f"gpm_{name}" for name in GPM_SHARES),
        *(column for pair in GPM_LINK_COLUMNS.values() for column in pair),
    ),
}
CARD_COLUMNS = (
    "gpu_name",
    "architecture",
    "max_sm_mhz",
    "default_power_limit_mw",
    "pcie_gen",
    "pcie_width",
    "nvlink_capacity_kb_s",
    "c2c_capacity_kb_s",
    "simulated",
)


def trace_columns(cards: Sequence[Card]) -> list[str]:
    """A counter that none of the cards has gets no column."""
    counters = [counter for counter in COUNTER_COLUMNS if any(counter in card.counters for card in cards)]
    readings = [column for counter in counters for column in COUNTER_COLUMNS[counter]]
    return ["t_s", "gpu", "uuid", "cap_mhz", *readings, *CARD_COLUMNS, "format"]


def trace_row(t_s: float, card: Card, sample: Sample, cap_mhz: int | None) -> dict[str, object]:
    """One row, by column. None stands for an empty cell."""
    gpm = sample.gpm or Gpm()
    row: dict[str, object] = {
        "t_s": round(t_s, 3),
        "gpu": card.index,
        "uuid": spreadsheet_text(card.uuid),
        "cap_mhz": cap_mhz,
        "util_gpu_pct": _whole(sample.util_gpu_pct),
        "util_mem_pct": _whole(sample.util_mem_pct),
        "sm_mhz": sample.sm_mhz,
        "mem_mhz": sample.mem_mhz,
        "power_mw": _whole(sample.power_w, KILO),
        "power_instant_mw": _whole(sample.power_instant_w, KILO),
        "power_limit_mw": _whole(sample.power_limit_w, KILO),
        "energy_mj": _whole(sample.energy_j, KILO),
        "temp_c": _whole(sample.temp_c),
        "event_reasons": sample.event_reasons,
        "processes": None if sample.pids is None else len(sample.pids),
        "graphics": None if sample.pids is None else int(sample.graphics),
        "media_active": _whole(sample.media_active),
        **{f"gpm_{name}": round(pct, 2) for name in GPM_SHARES if (pct := getattr(gpm, name)) is not None},
        "gpu_name": spreadsheet_text(card.name),
        "architecture": card.architecture,
        "max_sm_mhz": card.max_sm_mhz,
        "default_power_limit_mw": _whole(card.default_power_limit_w, KILO),
        "pcie_gen": card.pcie_gen,
        "pcie_width": card.pcie_width,
        "nvlink_capacity_kb_s": _whole(card.link_capacity_bytes_s.get(Link.NVLINK), 1 / KILO),
        "c2c_capacity_kb_s": _whole(card.link_capacity_bytes_s.get(Link.C2C), 1 / KILO),
        "simulated": int(card.simulated),
        "format": FORMAT,
    }
    for (tx, rx), traffic in ((PCIE_COLUMNS, sample.pcie), (NVLINK_COLUMNS, sample.nvlink)):
        if traffic:
            row[tx], row[rx] = round(traffic.tx_bytes_s / KILO), round(traffic.rx_bytes_s / KILO)
    for link, traffic in gpm.links.items():
        tx, rx = GPM_LINK_COLUMNS[link]
        row[tx], row[rx] = round(traffic.tx_bytes_s / MEBI, 2), round(traffic.rx_bytes_s / MEBI, 2)
    return row


def _whole(value: float | None, scale: float = 1) -> int | None:
    return None if value is None else round(value * scale)
