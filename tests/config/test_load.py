import math
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from dvfsd.base import paths
from dvfsd.base.errors import InputError
from dvfsd.config import document
from dvfsd.config.load import as_document, config_hash, load_config
from dvfsd.config.records import Mode, WorkClass
from dvfsd.config.schema import Config, GpuOverride, Match, Schedule, ServerTarget

CLEAN = """\
mode: control
slowdown_budget: 0.011
latency_sensitive: false
fixed_clocks_mhz: {memory: 1005}
sync_group: "no"
timezone: Europe/Prague
gpus:
  - match: {name: "*1080 Ti*"}
    slowdown_budget: unlimited
servers:
  - {url: "http://node:8000/metrics", time_per_token: 25ms, time_to_first_token: {P99.90: 1s, mean: 200ms}}
schedules:
  - {name: night, days: [mon, fri, sat, sun], start: "22:00", end: "06:00", slowdown_budget: 0.1}
"""
EXPECTED = Config(
    mode=Mode.CONTROL,
    slowdown_budget=0.011,
    fixed_clocks_mhz={WorkClass.MEMORY: 1005},
    sync_group="no",
    timezone="Europe/Prague",
    gpus=(GpuOverride(Match(name="*1080 Ti*"), slowdown_budget=math.inf),),
    servers=(
        ServerTarget(
            "http://node:8000/metrics", time_per_token=0.025, time_to_first_token={"p99.9": 1.0, "mean": 0.2}
        ),
    ),
    schedules=(Schedule("night", ("mon", "fri", "sat", "sun"), "22:00", "06:00", 0.1),),
)


@pytest.fixture
def load(tmp_path):
    def load(content, *defaults):
        path = tmp_path / "config.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_config(path, *defaults)

    return load


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("mode", "\ufeffmode"),
        ("mode", "---\n# A comment.\nMode"),
        ("\n", "\r\n"),
        ("\n", "  \n\n"),
        ("control", "CONTROL"),
        ("memory", "Memory"),
        ("unlimited", "Unlimited"),
        ("Europe/Prague", "europe/prague"),
        ("0.011", "1.1%"),
        ("0.011", "1.1 %"),
        ("0.011", "'1.1\N{NO-BREAK SPACE}%'"),
        ("0.011", "1.1e-2"),
        ("25ms", "0.025 S"),
        ("http://node:8000/metrics", "HTTP://Node:8000/"),
        ("false", "Off"),
        ("1005", "01005"),
        ("1005", "1005.0"),
        ("1005", "1005 MHz"),
        ('"no"', "no"),
        ('"22:00"', "22:00"),
        ('"06:00"', "6:00"),
        ("[mon, fri, sat, sun]", "Friday-Mon"),
        ("[mon, fri, sat, sun]", "[Sunday, fri-sat, MON]"),
        ("gpus:", "power_groups:\njobs:\ngpu_power_budget_watts: NULL\ngpus:"),
    ],
)
def test_other_spellings_mean_the_same(load, old, new):
    config = load(CLEAN.replace(old, new))
    assert config == EXPECTED
    assert config_hash(config) == config_hash(EXPECTED)


def test_a_character_may_be_escaped_as_json_does_it(load):
    assert load(r'currency: "\ud83d\udcb6"').currency == "\N{BANKNOTE WITH EURO SIGN}"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slowdown_budget: 5", "line 1: slowdown_budget: '5' is ambiguous. Write 5% or 0.05."),
        ("slowdown_budget: 1", "ambiguous. Write 1% or 0.01."),
        ("slowdown_budget: -5%", "out of range"),
        ("slowdown_budget: 500%", "out of range"),
        ("slowdown_budget: .nan", "not a slowdown budget"),
        ("slowdown_budget: 0,05", "not a slowdown budget"),
        ("slowdown_budget:", "slowdown_budget: this has no value"),
        (
            "\nslowdown_budgte: 5%",
            "line 2: the key 'slowdown_budgte' is unknown. Did you mean 'slowdown_budget'?",
        ),
        ("gpus: [{match: {idnex: 0}}]", "gpus[0].match: the key 'idnex' is unknown. Did you mean 'index'?"),
        ("gpus: [{mode: observe}]", "gpus[0]: the key 'match' is missing"),
        ("gpus:\n- match:\n  mode: control", "gpus[0].match: this has no value"),
        ("mode: observe\n\nMODE: control", "line 3: the key 'MODE' is repeated from line 1"),
        ("min_clocks_mhz: {idle: 900, Idle: 800}", "min_clocks_mhz: the key 'Idle' is repeated"),
        ("min_clocks_mhz: {memroy: 900}", "Did you mean 'memory'?"),
        ("min_clocks_mhz: {memory: 1.005}", "min_clocks_mhz.memory: '1.005' is out of range"),
        ("min_clocks_mhz: {memory: 900.5}", "not a whole number"),
        ("mode: off", "mode: 'off' is not one of the choices. Use one of: observe, control."),
        (r'currency: "\ud83d"', r"currency: this has a \u escape for half of a character"),
        (r'"\udcb6": 1', "half of a character"),
        (r'profile_dir: "/etc/\0"', "profile_dir: this has a NUL character"),
        ("mode: [control]", "mode: this takes a single value"),
        ("jobs: {rules: {partition: debug}}", "rule 1 does nothing"),
        ("jobs: {rules: {partition: 'a,b', slowdown_budget: 0}}", "Write one rule for each name"),
        ("mode:control", "Write each as `key: value`"),
        ("latency_sensitive: maybe", "neither true nor false"),
        ("gpu_power_budget_watts: 1,500", "not a number"),
        ("gpu_power_budget_watts: 0", "out of range"),
        ("price_per_kwh: 1e999", "out of range"),
        ("history_days: 0", "out of range"),
        ("listen: 19480", "not an address and port"),
        ("listen: localhost:70000", "not an address and port"),
        ("servers: {url: 'http://a'}", "servers: http://a/metrics has no target"),
        ("servers: {url: 'http://a', time_per_token: 25}", "Write it with its unit"),
        ("servers: {url: 'http://a', time_per_token: 0ms}", "out of range"),
        ("servers: {url: 'a:8000', time_per_token: 1s}", "is not a url"),
        ("servers: {url: 'http://a:70000', time_per_token: 1s}", "is not a url"),
        ("servers: {url: 'http://me:secret@a', time_per_token: 1s}", "url: a url may have no user"),
        ("servers: [&a {url: 'http://a', time_per_token: 1s}, *a]", "http://a/metrics is repeated"),
        ("state_dir: state", "not an absolute path"),
        ("timezone: ../../etc/passwd", "not a time zone"),
        ('sync_group: "a\\nb"', r"'a\nb' cannot be a name"),
        ("schedules: [{name: a, start: 24:30}]", "schedules[0].start: '24:30' is not a time of day"),
        ("schedules: [{name: a, start: 8:00, end: 08:00}]", "schedules[0]: the window has no length"),
        ("schedules: [{name: a, days: []}]", "is not a day"),
        ("schedules: [{name: a, days: month}]", "'month' is not a day"),
        ("schedules: [{name: a}, {name: a}]", "schedules: the name 'a' is repeated"),
        ("power_groups: [{name: a, watts: 300, match: []}]", "power_groups[0]: match is empty"),
        ("power_groups: [{name: node, watts: 300, match: {index: 0}}]", "the name 'node' is taken"),
        ("jobs: {min_slowdown_budget: 30%}", "jobs: min_slowdown_budget is above max_slowdown_budget (25%)"),
        ("gpus:\n- match: {name: *1080*}", "line 2: this is not valid YAML"),
        ("jobs:\n\topt_in: true", "Indent with spaces"),
        ("mode: observe\n---\nmode: control", "line 2: this is not valid YAML"),
        ('sync_group: "\\UFFFFFFFF"', "not text"),
        (b"currency: \xa3", "Save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_file_and_key(load, content, message):
    with pytest.raises(InputError, match=rf"config\.yaml.*{re.escape(message)}"):
        load(content)


def alias_bomb():
    return "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("#" * (document.MAX_BYTES + 1), "larger than the limit of 128 KiB"),
        ("gpus: " + "[" * 50_000, "deeper than the limit of 16"),
        (alias_bomb(), "aliases are expanded"),
        ("gpus: &self [*self]", "aliases are expanded"),
    ],
    ids=["size", "depth", "bomb", "cycle"],
)
def test_limits(load, content, message):
    with pytest.raises(InputError, match=message):
        load(content)


def test_an_endless_file_is_refused():
    with pytest.raises(InputError, match="larger than the limit"):
        load_config(Path("/dev/zero"))


def test_a_harmless_alias_works(load):
    config = load("fixed_clocks_mhz: &clocks {memory: 900}\nmin_clocks_mhz: *clocks")
    assert config.min_clocks_mhz == {WorkClass.MEMORY: 900}


@pytest.mark.parametrize("content", ["", "# Nothing yet.\n", "---\n"])
def test_an_empty_file_gives_the_defaults(load, content):
    assert load(content) == Config()


def test_only_the_default_file_may_be_absent(tmp_path, monkeypatch):
    monkeypatch.setattr(paths, "CONFIG_FILE", tmp_path / "config.yaml")
    assert load_config(None) == Config()
    with pytest.raises(InputError, match=r"cannot read .*config\.yaml: No such file"):
        load_config(paths.CONFIG_FILE)
    paths.CONFIG_FILE.symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="cannot read"):
        load_config(None)


def test_a_callers_defaults_yield_to_the_file(load):
    controlling = Config(mode=Mode.CONTROL)
    assert load("policy: fixed", controlling).mode is Mode.CONTROL
    assert load("mode: observe", controlling).mode is Mode.OBSERVE


def test_the_effective_configuration_loads_as_itself(load):
    assert load(yaml.safe_dump(as_document(EXPECTED))) == EXPECTED


def test_the_hash_tells_an_unlimited_budget_from_none(load):
    assert config_hash(load(CLEAN.replace("unlimited", "null"))) != config_hash(EXPECTED)


@settings(max_examples=150, deadline=None)
@given(st.integers(0, len(CLEAN)), st.integers(0, 12), st.text(" \n:-[]{}&*!?|>'\"%,.~09a\\\0", max_size=5))
def test_no_slip_of_the_keyboard_escapes_as_a_traceback(tmp_path_factory, start, length, typed):
    path = tmp_path_factory.getbasetemp() / "slip.yaml"
    path.write_text((CLEAN[:start] + typed + CLEAN[start + length :]).replace("timezone:", "#"))
    try:
        assert config_hash(load_config(path))
    except InputError as error:
        assert str(path) in str(error)
        assert str(error).isprintable()


@pytest.mark.parametrize(
    ("text", "seconds"),
    [("5m", 300), ("5 MIN", 300), ("90s", 90), ("1h30m", 5400), ("off", math.inf), ("false", math.inf)],
)
def test_the_wait_for_deep_idle_is_read_and_written_with_its_unit(tmp_path, text, seconds):
    path = tmp_path / "config.yaml"
    path.write_text(f"deep_idle_after: {text}\ngpus: [{{match: {{index: 0}}, deep_idle_after: {text}}}]")
    config = load_config(path)
    assert config.deep_idle_after == config.gpus[0].deep_idle_after == seconds
    path.write_text(yaml.safe_dump(as_document(config)))
    assert load_config(path) == config


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("deep_idle_after: 300", "Write it like 90s"),
        ("deep_idle_after: true", "Write it like 90s"),
        ("deep_idle_after: 500ms", "Write it like 90s"),
        ("deep_idle_after: 0s", "from 10s to 7d"),
        ("gpus: [{match: {}, lever: memory_lock}]", "set deep_idle_after"),
    ],
)
def test_a_wrong_way_to_ask_for_deep_idle_is_refused(tmp_path, line, cause):
    (tmp_path / "config.yaml").write_text(line)
    with pytest.raises(InputError, match=cause):
        load_config(tmp_path / "config.yaml")
