"""The columns of a trace. `record` writes by these tables, and `replay` reads by them.

A trace is a CSV file with a row for each GPU at each poll. Every row also describes its card. GPM is NVML's
set of fine counters, which Hopper and later cards have.
"""

from collections.abc import Sequence

from dvfsd.base.tables import Row
from dvfsd.gpu.records import Card, Counter, Gpm, Link, Sample
from dvfsd.trace import cells
from dvfsd.trace.cells import Cells

FORMAT = 1  # The version of the format, which every row states.
MAX_BYTES = 128 * 2**20  # This holds about 4 hours of an 8-GPU node.
KILO = 1e3
MEBI = 2**20

GPM_SHARES = tuple(name for name in Gpm.__struct_fields__ if name.endswith("_pct"))

# Each table goes from the name of a record's field to the cells that hold it.
_GPM_FIELDS = {
    **{name: cells.number(f"gpm_{name}", digits=2) for name in GPM_SHARES},
    "links": cells.by_link({link: cells.traffic(f"gpm_{link.value}_{{}}_mib_s", MEBI, 2) for link in Link}),
}
COUNTER_FIELDS: dict[Counter, dict[str, Cells]] = {
    Counter.UTILIZATION: {
        "util_gpu_pct": cells.number("util_gpu_pct"),
        "util_mem_pct": cells.number("util_mem_pct"),
    },
    Counter.CLOCKS: {"sm_mhz": cells.integer("sm_mhz"), "mem_mhz": cells.integer("mem_mhz")},
    Counter.POWER: {
        "power_w": cells.thousandths("power_mw"),
        "power_instant_w": cells.thousandths("power_instant_mw"),
    },
    Counter.ENERGY: {"energy_j": cells.energy_counter("energy_mj")},
    Counter.TEMPERATURE: {"temp_c": cells.number("temp_c")},
    Counter.EVENT_REASONS: {"event_reasons": cells.integer("event_reasons")},
    Counter.PROCESSES: {"pids": cells.process_count("processes"), "graphics": cells.flag("graphics")},
    Counter.MEDIA: {"media_active": cells.flag("media_active", if_empty=None)},
    Counter.POWER_LIMIT: {"power_limit_w": cells.thousandths("power_limit_mw")},
    Counter.PCIE: {"pcie": cells.traffic("pcie_{}_kb_s", KILO)},
    Counter.NVLINK: {"nvlink": cells.traffic("nvlink_{}_kb_s", KILO)},
    Counter.GPM: {"gpm": cells.record(Gpm, _GPM_FIELDS)},
}
SAMPLE_FIELDS = {name: part for fields in COUNTER_FIELDS.values() for name, part in fields.items()}
IDENTITY_FIELDS = {"index": cells.integer("gpu"), "uuid": cells.text("uuid")}
CARD_FIELDS = {
    "name": cells.text("gpu_name"),
    "architecture": cells.text("architecture"),
    "max_sm_mhz": cells.clock("max_sm_mhz"),
    "default_power_limit_w": cells.thousandths("default_power_limit_mw"),
    "pcie_gen": cells.integer("pcie_gen"),
    "pcie_width": cells.integer("pcie_width"),
    "link_capacity_bytes_s": cells.by_link(
        {link: cells.number(f"{link.value}_capacity_kb_s", KILO) for link in (Link.NVLINK, Link.C2C)}
    ),
    "simulated": cells.flag("simulated"),
}
CAP = cells.clock("cap_mhz")


def trace_columns(cards: Sequence[Card]) -> list[str]:
    """The columns of a trace of these cards. A counter that none of them has gets no column."""
    readings = [
        part
        for counter, fields in COUNTER_FIELDS.items()
        if any(counter in card.counters for card in cards)
        for part in fields.values()
    ]
    parts = [*IDENTITY_FIELDS.values(), CAP, *readings, *CARD_FIELDS.values()]
    return ["t_s", *cells.columns_of(parts), "format"]


def trace_row(t_s: float, card: Card, sample: Sample, cap_mhz: int | None) -> dict[str, object]:
    """One row, by column. None stands for an empty cell."""
    row = cells.write_fields(IDENTITY_FIELDS | CARD_FIELDS, card) | cells.write_fields(SAMPLE_FIELDS, sample)
    if sample.pids is None:
        row["graphics"] = None  # Only the list of processes can tell.
    return {"t_s": round(t_s, 3), **CAP.written(cap_mhz), **row, "format": FORMAT}


def stated_card(row: Row) -> Card:
    """The card just as the row describes it, with the counters that the trace has a column for."""
    counters = frozenset(
        counter
        for counter, fields in COUNTER_FIELDS.items()
        if row.columns.keys() & cells.columns_of(fields.values())
    )
    return Card(**cells.read_fields(IDENTITY_FIELDS | CARD_FIELDS, row), counters=counters)


def sample_of(row: Row) -> Sample:
    return Sample(**cells.read_fields(SAMPLE_FIELDS, row))
