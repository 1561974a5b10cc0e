"""`dvfsd report`, through its command line."""

import csv
import io
import json
import math
import re
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace
from typer.testing import CliRunner

from dvfsd.base.errors import DvfsdError, InputError
from dvfsd.cli.main import build_app
from dvfsd.config.records import Mode, WorkClass
from dvfsd.estimate.records import BaselineSource, Effect
from dvfsd.gpu.records import Setting
from dvfsd.ledger.records import Totals
from dvfsd.ledger.store import SUMS
from testbed.daemon import running_daemon
from testbed.needs import need_program
from tests.support.ledger import (
    CAPPED,
    HELD,
    KWH,
    UNCAPPED,
    capped_with,
    hour,
    observed,
    terms,
    wall,
    write_history,
)

MARCH = "2026-03-01 10:00"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "history.sqlite"


@pytest.fixture
def report(tmp_path):
    def run(*arguments, settings="", zone="UTC"):
        config = tmp_path / "config.yaml"
        config.write_text(f"state_dir: {tmp_path}\ntimezone: {zone}\n{settings}")
        command = ["report", "--config", str(config), *map(str, arguments)]
        result = CliRunner().invoke(build_app("report"), command, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.stdout

    return run


def kwh_by_key(document):
    return {row["key"]: row["energy_joules"] / KWH for row in document["rows"]}


@pytest.fixture
def two_months(path):
    write_history(
        path,
        hour("2026-02-28 23:00", jobs=["1"]),
        hour("2026-03-01 00:00", jobs=["1"]),
        hour("2026-03-02 00:00", on=terms(1), jobs=["2", "3"], work_class=WorkClass.COMPUTE),
        hour("2026-03-02 01:00", UNCAPPED, work_class=WorkClass.IDLE),
    )


@pytest.mark.usefixtures("two_months")
@pytest.mark.parametrize(
    ("by", "rows"),
    [
        ("day", {"2026-03-01": 1, "2026-03-02": 2}),
        ("week", {"2026-W09": 1, "2026-W10": 2}),
        ("GPU", {"GPU-0": 2, "GPU-1": 1}),
        ("class", {"memory": 1, "compute": 1, "idle": 1}),
        ("job", {"1": 1, "2": 0.5, "3": 0.5, "": 1}),
    ],
)
def test_every_grouping_of_a_month_adds_up_to_its_total(report, by, rows):
    document = report("2026-03", "--by", by, "--json")
    assert kwh_by_key(document) == rows
    assert (document["format"], document["total"]["energy_joules"]) == (1, 3 * KWH)


@pytest.mark.usefixtures("two_months")
def test_months_end_at_local_midnight(report):
    assert kwh_by_key(report("--by", "month", "--json")) == {"2026-02": 1, "2026-03": 3}
    assert kwh_by_key(report("--by", "month", "--json", zone="Europe/Berlin")) == {"2026-03": 4}


@pytest.mark.usefixtures("two_months")
def test_an_empty_period_has_no_energy_rather_than_zero(report, tmp_path):
    assert report("2020", "--json")["total"]["energy_joules"] is None
    assert "nothing was recorded" in report("2020", "--by", "job")
    report("2020", "--html", tmp_path / "page.html")
    assert "nothing was recorded" in (tmp_path / "page.html").read_text()


def test_a_card_with_no_power_reading_has_no_energy_rather_than_zero(report, path):
    write_history(path, hour(MARCH, energy_j=None))
    total = report("--json")["total"]
    assert (total["busy_seconds"], total["energy_joules"], total["estimated_saved_joules"]) == (
        3600,
        None,
        None,
    )
    assert re.search(r"Used +- kWh", report())


def test_money_and_co2_are_of_the_saving_net_of_the_host(report, path):
    write_history(path, hour(MARCH, on=terms(host_w=1800)))
    settings = "price_per_kwh: 0.5\ncurrency: EUR\nco2_grams_per_kwh: 400\n"
    total = report("--json", settings=settings)["total"]
    assert (total["cost"], total["co2_grams"]) == (0.5, 400)
    assert total["estimated_saved_joules"] == pytest.approx(0.25 * KWH)
    assert total["estimated_net_saved_joules"] == pytest.approx(0.2 * KWH)
    assert (total["estimated_saved_cost"], total["estimated_saved_co2_grams"]) == pytest.approx((0.1, 80))
    assert re.search(
        r"Net of the host +0.200 kWh +estimated +0.10 EUR, 0.0800 kg CO2", report(settings=settings)
    )


def test_host_watts_set_later_apply_to_time_recorded_without(report, path):
    write_history(path, hour(MARCH), hour(MARCH, on=terms(1, host_w=1800)))
    assert report("--json")["total"]["estimated_net_saved_joules"] is None
    assert "host's power is not set" in report()
    total = report("--json", settings="host_watts_per_gpu: 900")["total"]
    assert total["estimated_net_saved_joules"] == pytest.approx(0.425 * KWH)


def test_a_saving_modelled_from_a_profile_says_so(report, path):
    modelled = capped_with(Effect(0, 0.5, BaselineSource.PROFILE))
    write_history(path, hour(MARCH), hour(MARCH, modelled))
    assert "1.00 kWh of the saving is modelled from a profile" in report()


def test_it_names_who_was_slowed_and_counts_those_past_their_budget(report, path):
    slow = capped_with(Effect(0.2, 0.9))
    unlimited = terms(slowdown_budget=math.inf)
    write_history(
        path,
        hour(MARCH, jobs=["within"]),
        hour(MARCH, slow, jobs=["over"]),
        hour(MARCH, capped_with(Effect(0.5, 0.9)), unlimited, jobs=["unlimited"]),
        hour(MARCH, UNCAPPED, jobs=["untouched"]),
        hour(MARCH, slow),
    )
    jobs = report("--json")["jobs"]
    assert (jobs["count"], jobs["over_budget"]) == (4, 1)
    assert [row["key"] for row in jobs["most_slowed"]] == ["unlimited", "over", "within"]
    assert re.search(r"unlimited +20 min +50.0% \(none\).*\nover +10 min +20.0% \(5.0%\)", report())


def test_a_passing_probe_does_not_supply_the_reason(report, path):
    (steady,) = hour(MARCH, jobs=["42"])
    probe = replace(steady, setting=Setting(600), reason="A probe.", totals=Totals(seconds=3))
    reference = replace(probe, setting=Setting(), reason="A reference.")
    write_history(path, [probe, steady, probe, reference])
    caps = [(cap["lowest_cap_mhz"], cap["reason"]) for cap in report("--job", "42", "--json")["caps"]]
    assert caps == [(600, CAPPED.in_force.reason), (None, "A reference.")]


def test_a_table_that_leaves_jobs_out_says_so(report, path):
    write_history(path, *(hour(MARCH, jobs=[f"job-{n}"], energy_j=n) for n in range(1, 41)))
    text = report("--by", "job")
    assert re.search(
        r"busy-time slowdown\njob-40 .*\njob-16 [^\n]*\nTotal .*--csv and --json list them all", text, re.S
    )
    assert [row["key"] for row in report("--by", "job", "--json")["rows"]] == [
        f"job-{n}" for n in range(40, 0, -1)
    ]


def test_rows_of_several_batches_are_all_there(report, path, monkeypatch):
    monkeypatch.setattr("dvfsd.report.export.BATCH_ROWS", 2)
    write_history(path, *(hour(MARCH, jobs=[str(n)], energy_j=n * KWH) for n in range(1, 6)))
    rows = csv.DictReader(io.StringIO(report("--by", "job", "--csv")))
    expected = {str(n): n for n in range(1, 6)}
    assert {row["job"]: float(row["energy_kwh"]) for row in rows} == expected
    assert kwh_by_key(report("--by", "job", "--json")) == expected


def test_a_day_with_no_figures_is_a_gap_in_the_chart(report, path, tmp_path):
    write_history(path, *(hour(f"2026-03-0{day} 10:00") for day in (1, 2, 5)))
    report("--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    first, second, fifth = map(float, re.findall(r'<rect class="measured" x="([\d.]+)"', page))
    assert fifth - second == pytest.approx(3 * (second - first), abs=0.5)


def test_the_manual_names_every_field_and_table(report, path):
    write_history(path, hour(MARCH, observed(0.1, 0.2), jobs=["42"]), hour(MARCH))
    node, job = report("--json"), report("--json", "--job", "42")
    objects = [node, node["total"], node["rates"], node["jobs"], node["control"], job["caps"][0]]
    objects.append(node["outcome"])
    with closing(sqlite3.connect(path)) as connection:
        objects.append({name for (name,) in connection.execute("SELECT tbl_name FROM sqlite_master")})
    manual = (Path(__file__).parents[2] / "docs" / "reference" / "formats.md").read_text()
    assert [name for names in [*objects, SUMS] for name in names if f"`{name}`" not in manual] == []


def test_a_daemon_reports_what_it_exported(tmp_path):
    with running_daemon(tmp_path, "mode: control\npolicy: fixed\n", ("--simulate", "h100")) as daemon:
        daemon.wait_until(
            lambda: sum(each.value for each in daemon.metrics("dvfsd_gpu_energy_saved_joules")) > 0
        )
        exported = {
            each.labels["uuid"]: each.value for each in daemon.metrics("dvfsd_gpu_energy_joules_total")
        }
        daemon.stop()
        document = json.loads(
            daemon.cli("report", "--by", "gpu", "--json", "--config", daemon.config_path).stdout
        )
    assert document["simulated"]
    assert document["total"]["estimated_saved_joules"] > 0
    assert [
        row["key"] for row in document["rows"] if row["energy_joules"] >= exported[row["key"]] * 0.999
    ] == list(exported)


def test_a_job_gets_its_caps_their_reasons_and_its_slowdown(report, path):
    lower = CAPPED.under(setting=Setting(900))
    limited = CAPPED.under(setting=Setting(power_limit_w=200), cause="power", reason="Power is shared.")
    write_history(path, *(hour(MARCH, each, jobs=["42"]) for each in (CAPPED, lower, limited)))
    write_history(path, hour(MARCH, UNCAPPED, jobs=["43"]))
    text = report("--job", "42")
    assert "Yes, by an estimated 2.9% of its busy time; its budget was 5.0%." in text
    assert re.search(r"900 to 1005 MHz +measured +2.00 h +3 min +Memory-bound work keeps its pace\.", text)
    assert re.search(r"down to 200 W +power .* Power is shared\.", text)
    assert report("--job", "42", "--json")["total"]["energy_joules"] == 3 * KWH
    assert "No. dvfsd never capped" in report("--job", "43")
    with pytest.raises(DvfsdError, match="nothing on job"):
        report("--job", "42' OR '1'='1")


def test_a_job_under_a_power_budget_is_not_told_that_it_lost_nothing(report, path):
    limited = UNCAPPED.under(setting=Setting(power_limit_w=265), cause="power_budget")
    write_history(path, hour(MARCH, limited, jobs=["42"]))
    assert re.search(r"Perhaps, but .*A power budget limited", report("--job", "42"), re.S)


@pytest.mark.parametrize(
    ("cause", "words"), [("latency_target", "had a latency target"), ("measured", "budget was unlimited")]
)
def test_a_job_with_no_budget_is_told_what_it_had_instead(report, path, cause, words):
    capped = CAPPED.under(cause=cause)
    write_history(path, hour(MARCH, capped, on=terms(slowdown_budget=math.inf), jobs=["42"]))
    assert words in report("--job", "42")
    assert "% (none)" in report("2026-03")


def test_a_pid_leads_to_its_job(report, path):
    write_history(path, hour(MARCH, jobs=["pid-209-55", "pid-20917-530237"]))
    with pytest.raises(DvfsdError, match=r"job '209'\. Did you mean 'pid-209-55'"):
        report("--job", "209")


@pytest.mark.parametrize(
    ("days", "low", "high", "settings", "verdict", "answer"),
    [
        (2, 0.1, 0.2, "", "too_early", "seen only 48.0 h of GPU work, in 48 of the 160 hours"),
        (7, 0.1, 0.2, "", "yes", "A year like this: about 1,315 kWh."),
        (7, 0.1, 0.2, "host_watts_per_gpu: 1600", "likely", "cut a saving of 15.0% to 7.0%"),
        (7, 0.01, 0.2, "", "likely", "Probably"),
        (7, 0.0, 0.05, "", "maybe", "Only if"),
        (7, 0.0, 0.02, "", "no", "No. Even the high end"),
    ],
)
def test_observing_answers_whether_control_is_worth_it(
    report, path, days, low, high, settings, verdict, answer
):
    decisions = [observed(low, high, has_signal=number % 4 > 0) for number in range(days * 24)]
    write_history(path, *(hour(wall(MARCH) + 3600 * number, each) for number, each in enumerate(decisions)))
    document, text = report("--json", settings=settings), report(settings=settings)
    assert (document["control"]["verdict"], document["total"]["estimated_saved_joules"]) == (verdict, 0)
    assert answer in text
    assert "25% of the busy time had no usable signal" in text
    assert "Saved" not in text


@pytest.mark.parametrize(
    ("busy_share", "provisional", "answer"),
    [
        (1.0, "likely", "Provisional answer: Probably."),
        (0.5, None, "Too early to say: dvfsd has seen 30 min"),
    ],
)
def test_an_hour_of_work_gives_a_provisional_answer(report, path, busy_share, provisional, answer):
    write_history(path, hour(MARCH, observed(0.02, 0.04, likely=0.035), busy_share=busy_share))
    control, text = report("--json")["control"], report()
    assert (control["verdict"], control["provisional_verdict"]) == ("too_early", provisional)
    assert answer in text
    assert "would have saved about 3.5% of the 1.00 kWh" in text
    assert "save 3.5% (2.0% to 4.0%)" in text


@pytest.mark.parametrize("period", [[], ["2026-03"]])
@pytest.mark.parametrize(
    ("low", "high", "answer"),
    [(0.15, 0.25, "Yes, within"), (0.25, 0.35, "No, less"), (0.1, 0.15, "Yes, and more")],
)
def test_with_control_on_the_prediction_stands_beside_the_saving(report, path, period, low, high, answer):
    write_history(path, hour("2026-02-01 10:00", observed(low, high)), hour(MARCH))
    text = report(*period)
    assert "worth turning on" not in text
    assert re.search(rf"{answer}.*\n +Saved: an estimated 20.0%.*\n +Predicted: {(low + high) / 2:.1%}", text)


def test_a_control_node_on_which_nobody_opted_in_keeps_its_forecast(report, path):
    write_history(path, hour(MARCH, observed(0.1, 0.2), terms(mode=Mode.CONTROL, hold="not opted in")))
    assert re.search(r"Control is on, but has tuned no work.\n +Predicted: 15.0%", report())


def test_tuned_figures_leave_out_what_was_observed_or_held(report, path):
    held = hour(MARCH, HELD, terms(2, hold="held by the operator"), jobs=["held"])
    write_history(path, hour(MARCH, jobs=["tuned"]), hour(MARCH, observed(0.1, 0.2), terms(1)), held)
    document = report("--by", "job", "--json")
    names = ["estimated_tuned_saved_ratio", "estimated_tuned_slowdown_ratio", "tuned_energy_ratio"]
    rows = {row["key"]: [row[name] for name in names] for row in [document["total"], *document["rows"]]}
    assert rows["total"] == pytest.approx([0.2, 1 / 35, 1 / 3])
    assert (rows["held"], rows[""]) == ([None, None, 0], [None, None, 0])
    assert document["total"]["estimated_saved_ratio"] == pytest.approx(0.25 / 3.25)


def test_the_node_is_named_as_its_daemon_was(report, path, monkeypatch):
    for name, when in (("old", "2026-01-01 10:00"), ("gpu07", MARCH)):
        monkeypatch.setenv("DVFSD_NODE_NAME", name)
        write_history(path, hour(when, on=terms(len(name))))
    monkeypatch.delenv("DVFSD_NODE_NAME")
    assert report("--json")["node"] == "gpu07"


def test_accounts_and_partitions_are_charged_for_their_jobs_hours_in_the_period(report, path):
    labels = {"1": {"account": "physics", "partition": "a"}, "2": {"account": "physics", "partition": "b"}}
    on = terms(job_labels=labels)
    write_history(path, hour("2026-02-28 23:00", on=on, jobs=["1"]), hour(MARCH, on=on, jobs=["1", "2"]))
    write_history(
        path, hour(MARCH, on=terms(job_labels={"2": {"account": ""}}), jobs=["2", "3"]), hour(MARCH)
    )
    assert kwh_by_key(report("2026-03", "--by", "account", "--json")) == {"physics": 1.5, "": 1.5}
    assert kwh_by_key(report("--by", "partition", "--json")) == {"a": 1.5, "b": 1, "": 1.5}
    assert "(no account)" in report("--by", "account")


def test_a_pod_goes_by_its_namespace_and_name(report, path):
    on = terms(job_labels={"pod-1": {"namespace": "chat", "pod": "vllm-0"}})
    write_history(path, hour(MARCH, on=on, jobs=["pod-1", "7"]))
    assert kwh_by_key(report("--by", "namespace", "--json")) == {"chat": 0.5, "": 0.5}
    document = report("--by", "job", "--json")
    for rows in (document["rows"], document["jobs"]["most_slowed"]):
        assert {row["key"]: row["label"] for row in rows} == {"pod-1": "chat/vllm-0", "7": "7"}
    assert "Job pod-1 (chat/vllm-0)" in report("--job", "pod-1")
    with pytest.raises(DvfsdError, match="Did you mean 'pod-1'"):
        report("--job", "chat/vllm-0")


@pytest.mark.parametrize("migrated", [False, True])
def test_a_history_with_only_a_predicted_range_is_given_its_middle(report, path, migrated):
    shutil.copy(Path(__file__).parents[1] / "data/released/state/history.sqlite", path)
    if migrated:
        write_history(path, hour("2027-01-01 10:00", observed(0.1, 0.2)))
        assert report("2027", "--json")["total"]["predicted_saving_likely_joules"] == pytest.approx(
            0.15 * KWH
        )
    document = report("2026", "--by", "account", "--json")
    total = document["total"]
    assert kwh_by_key(document) == pytest.approx({"": document["total"]["energy_joules"] / KWH})
    middle_j = (total["predicted_saving_low_joules"] + total["predicted_saving_high_joules"]) / 2
    assert total["predicted_saving_likely_joules"] == pytest.approx(middle_j)
    assert document["outcome"]["presumed_tuned_joules"] == pytest.approx(total["tuned_energy_joules"])


def test_simulated_figures_are_never_called_measured(report, path, tmp_path):
    write_history(tmp_path / "history-simulated.sqlite", hour(MARCH, on=terms(simulated=True)))
    report("--html", tmp_path / "page.html")
    page = re.sub(r"<style>.*</style>|<[^>]*>", " ", (tmp_path / "page.html").read_text(), flags=re.S)
    for text in (report(), page):
        assert "SIMULATED" in text
        assert "measured" not in text
    assert next(csv.DictReader(io.StringIO(report("--csv"))))["source"] == "simulated"
    write_history(path, hour(MARCH))
    assert [report(*flag, "--json")["simulated"] for flag in ([], ["--simulate"])] == [False, True]


def test_csv_holds_numbers_and_no_formula(report, path):
    names = ["=1+1", "+1", " -1", "@SUM(A1)", "\t=1", "a;=1", 'a,"b"\n=1']
    write_history(path, hour(MARCH, capped_with(Effect(0.1, 1.25)), jobs=names))
    text = report("--by", "job", "--csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    assert len(rows) == len(names) == len(text.splitlines()) - 1
    cells = [cell for row in rows for cell in (row["job"] + ";" + row["label"]).split(";")]
    assert not [cell for cell in cells if cell.lstrip().startswith(("=", "+", "-", "@"))]
    assert sum(float(row["energy_kwh"]) for row in rows) == pytest.approx(1)
    assert sum(float(row["estimated_saved_kwh"]) for row in rows) == pytest.approx(-0.2)


def test_names_cannot_move_the_cursor(report, path):
    write_history(path, hour(MARCH, on=terms(name="\x1b[2Jcard"), jobs=["\x1b[2Jjob"]))
    text = report("--by", "gpu") + report("--job", "\x1b[2Jjob")
    assert "\x1b" not in text
    assert r"\x1b[2Jcard" in text


def test_each_fault_gets_one_message(report, path, tmp_path):
    with pytest.raises(DvfsdError, match=r"no history at .*Start `dvfsd run`"):
        report()
    write_history(path, hour(MARCH))
    with pytest.raises(InputError, match="choose one"):
        report("--csv", "--json")
    with pytest.raises(DvfsdError, match=r"cannot write .*No such file"):
        report("--html", tmp_path / "missing" / "page.html")
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("PRAGMA user_version = 1000")
    for content, message in [(path.read_bytes(), "newer dvfsd"), (b"x" * 999, "damaged"), (b"", "empty")]:
        path.write_bytes(content)
        with pytest.raises(DvfsdError, match=message):
            report()
        assert path.read_bytes() == content


@pytest.mark.parametrize(("module", "imported"), [("cli.run", False), ("report.page", True)])
def test_only_the_page_imports_jinja2(module, imported):
    script = f"import sys, dvfsd.daemon.lifecycle, dvfsd.{module}; print('jinja2' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == f"{imported}\n"


def test_names_that_look_like_markup_stay_text(report, path, tmp_path):
    name = "[bold]:smile:{{ 7 * 7 }}<b>"
    write_history(path, hour(MARCH, jobs=[name]))
    assert name in report("--by", "job")
    report("--html", tmp_path / "page.html")
    assert ">[bold]:smile:{{ 7 * 7 }}&lt;b&gt;</th>" in (tmp_path / "page.html").read_text()


# The page forbids scripts, so another page holds it in a frame and inspects it from outside.
INSPECTOR = """<iframe src="page.html" width="1000" height="800" onload="
    const page = this.contentDocument, all = selector => [...page.querySelectorAll(selector)];
    document.body.textContent = JSON.stringify({
        fetched: this.contentWindow.performance.getEntriesByType('resource').length,
        foreign: all('script, img, link, [src], [href]').length,
        overflow: page.documentElement.scrollWidth > page.documentElement.clientWidth,
        hostile: all('tbody th').filter(cell => cell.innerText.endsWith('onerror=alert(1)>')).length,
        fills: [...new Set(all('.charts rect').map(bar => getComputedStyle(bar).fill))].length,
        bars: all('.charts rect.measured').map(bar => bar.getBoundingClientRect().height),
        lead: page.querySelector('header + *').innerText,
        badges: all('table .tag').length,
        captions: all('table').map(table => table.caption.innerText.split('Estimated').length - 1),
        tiles: all('.tile').map(tile => tile.innerText.split(/\\n+/).slice(0, 3)),
    })"></iframe>"""


def test_the_page_in_a_real_browser(report, path, tmp_path):
    hostile = '"></th><img src=x onerror=alert(1)>'
    write_history(
        path,
        hour(MARCH, on=terms(name=hostile), jobs=[hostile]),
        hour("2026-03-01 11:00", observed(0.1, 0.2), terms(1), energy_j=2 * KWH),
    )
    report("--html", tmp_path / "page.html", settings="price_per_kwh: 1\ncurrency: <img>")
    (tmp_path / "inspector.html").write_text(INSPECTOR)
    flags = "--headless --no-sandbox --disable-gpu --disable-background-networking --no-proxy-server"
    command = [need_program("chromium"), *flags.split(), "--host-resolver-rules=MAP * ~NOTFOUND"]
    command += ["--allow-file-access-from-files", f"--user-data-dir={tmp_path / 'browser'}", "--dump-dom"]
    dom = subprocess.check_output([*command, (tmp_path / "inspector.html").as_uri()], text=True)
    seen = json.loads(re.search(r"<body>(.*)</body>", dom)[1])
    assert (seen["fetched"], seen["foreign"], seen["overflow"]) == (0, 0, False)
    assert (seen["hostile"], seen["fills"]) == (3, 3)
    assert seen["bars"][1] / seen["bars"][0] == pytest.approx(2, rel=0.01)
    assert seen["tiles"] == [
        ["measured", "Used", "3.00 kWh"],
        ["measured", "Tuned", "33.3%"],
        ["estimated", "Saved", "0.250 kWh"],
        ["estimated", "Busy-time slowdown", "2.9%"],
        ["predicted", "Could save", "0.300 kWh"],
    ]
    assert seen["lead"] == (
        "dvfsd saved an estimated 0.250 kWh: the work that it tuned used 20.0% less energy and took 2.9% "
        "more busy time, and that work used 33.3% of the GPUs' energy."
    )
    assert (seen["badges"], seen["captions"]) == (0, [1] * 5)
    assert "The baseline is the energy that" in (tmp_path / "page.html").read_text()


def change(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        connection.execute(statement)


@pytest.mark.usefixtures("two_months")
@pytest.mark.parametrize(
    "damage", ["energy_j = 9e999", "delay_s = 1e300", "seconds = -1e9", "baseline_j = 0"]
)
def test_an_impossible_figure_is_named_by_its_hour_and_other_periods_still_report(path, report, damage):
    change(path, f"UPDATE class_hours SET {damage} WHERE hour = {wall('2026-02-28 23:00')}")
    for form in ([], ["--json"], ["--csv"]):
        with pytest.raises(DvfsdError, match=r"impossible figure for the hour '2026-02-28 23:00.*--since"):
            report(*form)
    assert report("2026-03", "--json")["total"]["energy_joules"] == 3 * KWH


@pytest.mark.usefixtures("two_months")
@pytest.mark.parametrize(
    ("damage", "asked", "named"),
    [
        ("jobs SET energy_j = 9e999 WHERE job = '2'", "--by job --csv", "the job '2'"),
        ("jobs SET busy_s = x'ff' WHERE job = '2'", "--by job", "the job '2'"),
        ("jobs SET energy_j = 9e999", "--by account", "the job"),
        ("gpu_hours SET energy_j = 9e999 WHERE gpu = 1", "--by gpu", "the GPU 'GPU-1'"),
        ("usage SET delay_s = 9e999", "--job 2", "the hour"),
        ("caps SET seconds = 9e999", "--job 2", "that job's caps"),
        ("class_hours SET hour = 1e18 WHERE class = 'idle'", "", "the date of an hour"),
    ],
)
def test_an_impossible_figure_in_any_table_gets_one_message(path, report, damage, asked, named):
    change(path, f"UPDATE {damage}")
    with pytest.raises(DvfsdError, match=f"impossible figure for {named}"):
        report(*asked.split())
