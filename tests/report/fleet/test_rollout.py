"""The steps of the manual's roll-out, each as the manual writes it."""

import re
from pathlib import Path

import pytest

from dvfsd.config.load import load_config
from dvfsd.config.records import Mode
from dvfsd.engine.engine import Engine
from testbed.harness import shipped_profiles
from tests.support.jobs import CARDS, at, requested, see, slurm

MANUAL = (Path(__file__).parents[3] / "docs" / "guides" / "fleet.md").read_text()
STEPS = ["", *re.findall(r"```yaml\n(\w.*?)```", MANUAL, re.S)]


@pytest.mark.parametrize(
    ("node", "partition", "tuned_in_steps"),
    [
        ("gpu002.example.org", "main", [2, 4]),
        ("gpu003", "main", [4]),
        ("gpu003", "scavenger", [3, 4]),
        ("gpu200", "benchmarks", []),
    ],
)
def test_each_step_tunes_what_it_says_and_forecasts_the_rest(
    tmp_path, monkeypatch, node, partition, tuned_in_steps
):
    monkeypatch.setenv("DVFSD_NODE_NAME", node)
    assert len(STEPS) == 4
    for step, text in enumerate(STEPS, start=1):
        (tmp_path / "config.yaml").write_text(text)
        engine = Engine(load_config(tmp_path / "config.yaml"), shipped_profiles())
        engine.add(CARDS[0])
        engine.registry.start(requested("7", 0, partition=partition))
        see(engine.registry, [slurm("7")])
        engine.cycle([], at(0))
        (terms,) = engine.terms.values()
        tuned = terms.mode is Mode.CONTROL and not terms.hold
        assert tuned is (step in tuned_in_steps)
        assert tuned or terms.mode is Mode.OBSERVE or terms.untuned_by_choice
