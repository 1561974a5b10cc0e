import pytest
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.gpu.records import Counter, Link, Setting
from dvfsd.trace.columns import trace_columns, trace_row
from dvfsd.trace.playback import play_trace
from tests.support.scripted import COARSE, FINE, work
from tests.support.traces import TRACES, write_rows


@pytest.fixture
def trace(tmp_path):
    def write(text):
        (tmp_path / "trace.csv").write_text(text)
        return play_trace(tmp_path / "trace.csv")

    return write


def test_a_written_row_reads_back(tmp_path):
    card = replace(FINE, name="=Card, the first", index=3, simulated=True, pcie_gen=4, pcie_width=8)
    sample = work(watts=400.5, dram=50, pipe=12.25, nvlink=0.5, pids=(1, 2), energy_j=5e9, mem_mhz=2619)
    row = trace_row(0.2, card, sample, 1200)
    assert row["gpu_name"].startswith("'")
    path = write_rows(tmp_path / "t.csv", [{column: row.get(column) for column in trace_columns([card])}])
    (moment,) = play_trace(path)
    found, read = moment.gpu.card, moment.gpu.read(set(Counter))
    assert (moment.t_s, moment.setting) == (0.2, Setting(1200))
    assert (found.uuid, found.index, found.name, found.simulated) == (card.uuid, 3, card.name, True)
    assert found.link_capacity_bytes_s[Link.PCIE] == pytest.approx(15.75e9, rel=0.001)
    assert read.gpm.links[Link.NVLINK].tx_bytes_s == pytest.approx(225e9)
    assert replace(read, gpm=replace(read.gpm, links=sample.gpm.links)) == sample


def test_a_counter_that_no_card_has_gets_no_column():
    assert not [column for column in trace_columns([COARSE]) if column.startswith("gpm_")]


def test_a_trace_with_only_the_basic_columns_is_one_uncapped_gpu_of_its_family():
    moments = list(play_trace(TRACES / "gemm_bf16.csv"))
    (card,) = {moment.gpu.card.uuid: moment.gpu.card for moment in moments}.values()
    assert (card.architecture, card.clocks_mhz[0], card.clocks_mhz[-1]) == ("hopper", 345, 1980)
    assert {moment.setting for moment in moments} == {Setting()}


def test_gpm_covers_the_time_since_it_was_last_read(trace):
    moments = trace("t_s,gpm_dram_pct\n0,99\n0.1,10\n0.4,50\n0.6,\n")
    next(moments).gpu.read({Counter.GPM})
    gpu = list(moments)[-1].gpu
    assert gpu.read({Counter.GPM}).gpm.dram_pct == pytest.approx(40)
    assert gpu.read({Counter.GPM}).gpm is None


def test_an_energy_count_rounded_by_a_spreadsheet_is_no_reading(trace):
    assert (
        next(trace("t_s,util_gpu_pct,energy_mj\n0,0,1.23457E+11\n")).gpu.read({Counter.ENERGY}).energy_j
        is None
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("t_s,util_gpu_pct\n", "no rows"),
        ("t_s,sm_mhz\n0,1980\n", "no util_gpu_pct column"),
        ("t_s,util_gpu_pct\n0,high\n", "row 2, column util_gpu_pct: 'high'"),
        ("t_s,util_gpu_pct\n,5\n", "row 2, column t_s: the time is missing"),
        ("t_s,util_gpu_pct\n1,5\n1,5\n", "row 3, column t_s: 1 does not follow 1"),
        ("t_s,util_gpu_pct\n1e300,5\n", "row 2, column t_s"),
        ("t_s,util_gpu_pct,sm_mhz\n0,5,1980\n1,1980\n", "row 3 has fewer cells"),
        ("t_s,util_gpu_pct,format\n0,5,2\n", "up to format 1"),
        ("t_s,util_gpu_pct,max_sm_mhz\n0,5,1980000000\n", "column max_sm_mhz"),
        ("t_s,util_gpu_pct,cap_mhz\n0,5,-3\n", "column cap_mhz"),
        pytest.param(
            "t_s,util_gpu_pct,uuid\n" + "".join(f"0,5,g{i}\n" for i in range(65)), "at most 64 GPUs", id="65"
        ),
    ],
)
def test_a_bad_trace_is_refused_with_its_place_and_cause(trace, text, message):
    with pytest.raises(InputError, match=rf"trace\.csv.*{message}"):
        list(trace(text))
