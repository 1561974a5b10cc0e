"""`match.hostname`, from the file to a card's mode."""

import pytest

from dvfsd.base.errors import InputError
from dvfsd.config.load import load_config
from dvfsd.config.matching import for_card
from dvfsd.config.records import Mode
from dvfsd.gpu.records import Card


@pytest.fixture
def mode_on(tmp_path, monkeypatch):
    def find(node, hostname, more=""):
        monkeypatch.setenv("DVFSD_NODE_NAME", node)
        (tmp_path / "c.yaml").write_text(
            f'gpus: [{{match: {{hostname: "{hostname}"{more}}}, mode: control}}]'
        )
        return for_card(load_config(tmp_path / "c.yaml"), Card("GPU-a", 0, "Tesla V100")).mode

    return find


@pytest.mark.parametrize(
    ("hostname", "chosen", "others"),
    [
        ("gpu01", ["gpu01", "GPU01.example.org"], ["gpu010", "agpu01"]),
        ("GPU0?", ["gpu07"], ["gpu17"]),
        ("*.rack1.example.org", ["a.rack1.example.org"], ["a", "a.rack2.example.org"]),
        ("gpu[10-20]", ["gpu10", "gpu15", "gpu20"], ["gpu1", "gpu2", "gpu21"]),
        ("gpu[001-002,017], dgx*", ["gpu002", "gpu017", "dgx9"], ["gpu2", "gpu003"]),
        ("r[1-2][a-c]*", ["r2b07"], ["r3b07", "r2d07"]),
    ],
)
def test_one_file_turns_control_on_for_the_named_nodes_only(mode_on, hostname, chosen, others):
    assert {mode_on(node, hostname) for node in chosen} == {Mode.CONTROL}
    assert {mode_on(node, hostname) for node in others} == {Mode.OBSERVE}


def test_the_other_keys_must_fit_too(mode_on):
    assert mode_on("gpu01", "gpu*", ", index: 1") is Mode.OBSERVE


def test_the_name_is_the_machines_unless_one_is_given(mode_on, monkeypatch):
    monkeypatch.setattr("socket.gethostname", lambda: "own")
    assert (mode_on("", "own"), mode_on("given", "own")) == (Mode.CONTROL, Mode.OBSERVE)


@pytest.mark.parametrize(
    ("hostname", "message"),
    [
        ("gpu[01-", "not a pattern"),
        ("gpu01 gpu02", "not a pattern"),
        ("gpu0[12]", "one number to Slurm"),
        ("gpu[1-999999999][5-1]", "not a rising range"),
        ("gpu[1-999999999]", "limit of 20,000"),
    ],
)
def test_a_pattern_that_would_choose_the_wrong_nodes_is_refused(mode_on, hostname, message):
    with pytest.raises(InputError, match=f"line 1: gpus.0..match.hostname: .*{message}"):
        mode_on("gpu01", hostname)
