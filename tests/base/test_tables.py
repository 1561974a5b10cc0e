import json
import subprocess

import pytest

from dvfsd.base.errors import InputError
from dvfsd.base.tables import read_table, spreadsheet_text
from testbed.daemon import CHECKOUT, DVFSD


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "table.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        rows = read_table(path, kind="sweep", required=["time_s"], max_bytes=2**20)
        return [(row.text("name"), row.number("time_s"), row.number("count")) for row in rows]

    return read


@pytest.mark.parametrize(
    "content",
    [
        "name,time_s,count\na b,0.5,1234\nc,2,\n",
        "\ufeffname,time_s,count\r\na b,0.5,1234\r\nc,2,\r\n",
        "name,time_s,count\ra b,0.5,1234\rc,2,N/A",
        "My sweep,,\n\n Name , Time S ,COUNT\n\n a\xa0b , 0.5 ,1234\n,,\n# a note\nc,2\n",
        "count,other,time_s,name,,\n1.234E+03,x,.5,a b,,\n,y,2,c,,\n",
        'name,time_s,count\n"a b","0.5","1,234"\nname,time_s,count\nc,2,\n',
        "sep=;\nname;time_s;count\na b;0,5;1.234\nc;2;\n",
        "name;time_s;count\na b;0,5;1\u202f234\nc;2;\n",
        "name\ttime_s\tcount\na b\t0.5\t1,234\nc\t2\t\n",
        'name,time_s,count\na b,"0,5",1234\nc,2,\n',
    ],
)
def test_a_table_reads_the_same_however_it_was_saved(read, content):
    assert read(content) == [("a b", 0.5, 1234), ("c", 2, None)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a sweep: no header names time_s"),
        ("name,seconds\na,1\n", "no header names time_s"),
        ("time_s,Time_s\n1,2\n", "row 1 names a column twice"),
        ("time_s,count\n1,2\n\n#DIV/0!,2\n", "row 4, column time_s: '#DIV/0!' is not a number"),
        ("time_s,count\n1,1e999\n", "row 2, column count"),
        ("time_s,count\n1,2 3\n", "row 2, column count"),
        (
            "time_s;count\n1,234;2\n",
            "row 2, column time_s: the comma in '1,234' may mark decimals or thousands",
        ),
        ("time_s;count\n0,5;2.5\n", "row 2, column time_s"),
        ("time_s,count\n0,5,2\n", "row 2 has 3 cells under a header of 2"),
        ('time_s,name\n1,"open\n2,b\n', "is not a CSV sweep"),
        ("time_s\n1\n".encode("utf-16"), "is not UTF-8 text.*Set-Content -Encoding utf8"),
        pytest.param("time_s\n" + "1" * 2**19, "row 2 is over the limit", id="long line"),
        pytest.param("time_s\n" + '"\n",' * 2**17, "is over the limit of 65,536", id="long row"),
        pytest.param("time_s\n" + "1\n" * 2**20, "over the limit of 1 MiB", id="large"),
    ],
)
def test_a_bad_table_is_refused_with_its_place_and_cause(read, content, message):
    with pytest.raises(InputError, match=rf"table\.csv.*{message}"):
        read(content)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(InputError, match=r"cannot read the trace .*absent\.csv"):
        list(read_table(tmp_path / "absent.csv", kind="trace", required=["t_s"], max_bytes=10))


@pytest.mark.parametrize("name", ["=1+1", "+cmd", "-2", "@SUM(A1)"])
def test_text_is_written_as_no_formula_and_read_back_whole(read, name):
    assert spreadsheet_text(f" {name}") == f"'{name}"
    assert read(f"name,time_s\n{spreadsheet_text(name)},1\n")[0][0] == name


def run_limited(*arguments):
    """Run a command with 400 MiB of memory and 20 s of CPU time, which a busy machine does not use up."""
    command = ["prlimit", f"--as={400 * 2**20}", "--cpu=20", *DVFSD, *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("cell", "repeats", "message"),
    [("1", 60_000, "is not a number"), ("1,", 60 * 2**20, "over the limit of 65,536 characters")],
)
def test_a_huge_cell_or_line_is_refused_in_little_time_and_memory(tmp_path, cell, repeats, message):
    path = tmp_path / "trace.csv"
    path.write_text(f"t_s,util_gpu_pct\n0,{cell * repeats}x\n")
    result = run_limited("replay", path)
    path.unlink()
    assert (result.returncode, message in result.stderr) == (2, True)


def test_a_report_that_does_not_fit_in_memory_gives_no_traceback(tmp_path):
    report = json.loads((CHECKOUT / "tests/data/released/report-by-job.json").read_text())
    row = json.dumps(report["rows"][0] | {"key": "KEY"})
    before, after = json.dumps(report | {"rows": "ROWS"}).split('"ROWS"')
    rows = (row.replace("KEY", str(key)) for key in range(126 * 2**20 // (len(row) + 4)))
    path = tmp_path / "report.json"
    path.write_text(f"{before}[{','.join(rows)}]{after}")
    result = run_limited("merge-reports", path)
    path.unlink()
    assert "Traceback" not in result.stderr
    assert result.returncode == 0 or "not enough memory" in result.stderr
