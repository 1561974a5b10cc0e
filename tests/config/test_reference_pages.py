"""The reference pages say what the code does."""

import json
import re
import runpy
import sys
from pathlib import Path

import msgspec
import pytest

from dvfsd.calibrate.sweep.rows import SweepRow
from dvfsd.config import document, schema
from dvfsd.config.profiles import ProfileFile, load_profiles
from dvfsd.config.records import WorkClass

CHECKOUT = Path(__file__).parents[2]
REGENERATE = CHECKOUT / "profiles" / "regenerate.py"


def page(name):
    (file,) = (CHECKOUT / "docs").rglob(f"{name}.md")
    return file.read_text(encoding="utf-8")


def table(name, heading):
    """The rows under a heading, by each quoted name in their first cell."""
    section = re.split(r"^#+ ", page(name).split(f"# {heading}\n")[1], flags=re.MULTILINE)[0]
    rows = [line.strip("| ").split("|") for line in section.splitlines() if line.startswith("|")]
    return {key: [cell.strip() for cell in row[1:]] for row in rows for key in re.findall("`(.+?)`", row[0])}


@pytest.mark.parametrize(
    ("name", "heading", "record"),
    [
        ("configuration", "Keys", schema.Config),
        ("configuration", "`gpus`", schema.GpuOverride),
        ("configuration", "`match`", schema.Match),
        ("configuration", "`power_groups`", schema.PowerGroup),
        ("configuration", "`jobs`", schema.Jobs),
        ("configuration", "`rules`", schema.JobRule),
        ("configuration", "`kubernetes`", schema.Kubernetes),
        ("configuration", "`servers`", schema.ServerTarget),
        ("configuration", "`engine`", schema.ServerEngine),
        ("configuration", "`schedules`", schema.Schedule),
        ("profiles", "Keys", ProfileFile),
    ],
)
def test_every_key_is_listed_with_its_default(tmp_path, name, heading, record):
    listed, fields = table(name, heading), msgspec.structs.fields(record)
    assert set(listed) == {field.name for field in fields}
    assert {key for key in listed if listed[key][0] == "required"} == {f.name for f in fields if f.required}
    defaults = record(**{field.name: "given" for field in fields if field.required})
    stated = [f"{key}: {cells[0].strip('`')}\n" for key, cells in listed.items() if "`" in cells[0]]
    (tmp_path / "stated").write_text("".join(stated))
    optional = msgspec.defstruct("Optional", [(f.name, f.type, getattr(defaults, f.name)) for f in fields])
    assert document.read_document(tmp_path / "stated", optional()) == optional()


@pytest.mark.parametrize(
    ("name", "defaults"), [("configuration", schema.Config()), ("profiles", ProfileFile())]
)
def test_the_example_loads(tmp_path, name, defaults):
    (tmp_path / "example").write_text(re.search(r"```yaml\n(.*?)```", page(name), re.DOTALL)[1])
    assert document.read_document(tmp_path / "example", defaults) != defaults


def test_the_limits_are_stated():
    for limit in (
        f"{document.MAX_BYTES // 1024} KiB",
        f"{document.MAX_DEPTH} levels",
        f"{document.MAX_VALUES:,}",
    ):
        assert limit in page("configuration")


def test_the_sweeps_columns_are_listed():
    assert tuple(table("calibration", "The sweep format")) == SweepRow.__struct_fields__


def test_the_floors_are_the_shipped_ones_and_assumptions_are_starred(tmp_path):
    listed = table("profiles", "The shipped profiles")
    shipped = load_profiles(schema.Config(state_dir=tmp_path, profile_dir=tmp_path)).shipped
    assert set(listed) == {source.name for source in shipped}
    for source in shipped:
        text = source.path.read_text(encoding="utf-8")
        for work_class, cell in zip(WorkClass, listed[source.name][1:], strict=True):
            mhz = source.file.min_clocks_mhz[work_class]
            assert cell == (str(mhz) if f"{work_class.value}: {mhz}  # Measured" in text else rf"{mhz}\*")


def test_the_listed_sources_are_all_that_regenerating_needs(tmp_path, monkeypatch):
    script, clocks_mhz = runpy.run_path(str(REGENERATE)), range(600, 1501, 100)
    parts = [part for family in script["FAMILIES"].values() for part in family.parts]
    for file in table("profiles", "Sources"):
        rows = [
            f"{part.card},{name},{mhz},{time_s},{time_s},{mhz / 5}\n"
            for part in parts
            if part.file == file
            for mhz in clocks_mhz
            for name, time_s in ((part.workloads[0], 1500 / mhz), ("stream", 1.0))
        ]
        sweep = "card,workload,sm_mhz,time_s,itl_s,power_w\n" + "".join(rows)
        idle = json.dumps({mhz: 50 + (mhz / 300) ** 2 for mhz in clocks_mhz})
        (tmp_path / file).write_text(sweep if rows else idle)
    monkeypatch.setattr(sys, "argv", ["regenerate.py", str(tmp_path), "--output", str(tmp_path)])
    script["main"]()
    profiles = load_profiles(schema.Config(state_dir=tmp_path, profile_dir=tmp_path))
    assert {each.name for each in profiles.shipped} - {each.name for each in profiles.own} == {"generic"}
    assert all(set(each.file.curves) == set(WorkClass) for each in profiles.own)
