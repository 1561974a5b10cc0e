"""`make test-kubernetes` tries the schema with Helm."""

import runpy

import yaml

from dvfsd import __version__
from dvfsd.config.schema import ServerTarget
from testbed.daemon import CHECKOUT


def test_the_charts_schema_has_the_configurations_keys():
    script = runpy.run_path(str(CHECKOUT / "packaging/chart_schema.py"))
    assert script["SCHEMA_FILE"].read_text() == script["updated_text"](), "Run packaging/chart_schema.py."


def test_the_charts_schema_takes_a_latency_target_as_a_mean_or_as_percentiles():
    script = runpy.run_path(str(CHECKOUT / "packaging/chart_schema.py"))
    target = script["record"](ServerTarget)["patternProperties"]["(?i)^time_per_token$"]
    assert {"string", "object"} <= set(target["type"])
    assert target["additionalProperties"]["pattern"] == target["pattern"]


def test_the_chart_has_dvfsds_version():
    chart = yaml.safe_load((CHECKOUT / "packaging/chart/Chart.yaml").read_text())
    assert (chart["version"], chart["appVersion"]) == (__version__,) * 2, "Run packaging/chart_schema.py."
