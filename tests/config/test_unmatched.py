from dvfsd.config.schema import Config, GpuOverride, Match, PowerGroup
from dvfsd.config.unmatched import unmatched
from dvfsd.gpu.records import Card

CARDS = [Card("GPU-a", 0, "NVIDIA A100-SXM4-80GB")]


def notes_on(match, cards=CARDS):
    return unmatched(Config(gpus=(GpuOverride(match),)), cards)


def test_a_name_that_lacks_its_stars_is_a_slip_and_gets_the_fix():
    [(note, likely_slip)] = notes_on(Match(name="a100")).items()
    assert likely_slip and note.startswith("gpus[0] ") and '"*a100*"' in note


def test_a_match_for_another_kind_of_node_is_only_noted():
    for match in (Match(name="A10"), Match(name="*H100*"), Match(index=3), Match(index=3, name="*A100*")):
        assert list(notes_on(match).values()) == [False]
    [note] = unmatched(Config(power_groups=(PowerGroup("riser", 500, (Match(index=3),)),)), CARDS)
    assert "riser" in note


def test_nothing_is_said_of_a_match_that_works_or_before_any_gpu_is_known():
    assert notes_on(Match(name="*A100*")) == notes_on(Match(name="A100"), cards=[]) == {}


def test_a_match_for_other_hosts_gives_this_ones_name(monkeypatch):
    monkeypatch.setenv("DVFSD_NODE_NAME", "gpu03")
    notes = notes_on(Match(hostname="gpu[01-02]", name="a100"))
    assert notes == {"gpus[0] is for other hosts than this one, gpu03.": False}
