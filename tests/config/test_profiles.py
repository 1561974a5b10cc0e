from itertools import pairwise

import pytest
from msgspec.structs import replace

from dvfsd.base.errors import InputError
from dvfsd.config.curves import end_at, point_at
from dvfsd.config.matching import for_card, matches
from dvfsd.config.profiles import load_profiles
from dvfsd.config.records import CurvePoint, Mode, WorkClass
from dvfsd.config.schema import Config, GpuOverride, Match
from dvfsd.gpu.records import Card

MEMORY, COMPUTE, IDLE = WorkClass.MEMORY, WorkClass.COMPUTE, WorkClass.IDLE


def make_card(name, architecture, top_mhz):
    clocks = tuple(range(top_mhz, 299, -15))[::-1]
    return Card("GPU-abc", 3, name, architecture, board="7", clocks_mhz=clocks, max_sm_mhz=top_mhz)


V100 = make_card("Tesla V100-SXM2-32GB", "volta", 1530)


@pytest.fixture
def config(tmp_path):
    for folder in ("own", "profiles"):
        (tmp_path / folder).mkdir()
    return Config(state_dir=tmp_path, profile_dir=tmp_path / "own")


def resolve(config, card):
    return load_profiles(config).for_card(card, for_card(config, card))


def test_every_key_of_a_match_must_fit():
    assert matches(Match(uuid="gpu-ABC", index=3, name="*v100*", board="7", architecture="Volta"), V100)
    for miss in (Match(uuid="GPU-ab"), Match(index=0), Match(name="V100"), Match(index=3, board="8")):
        assert not matches(miss, V100)


def test_later_overrides_win_and_clocks_merge_by_class():
    overrides = (
        GpuOverride(Match(name="*V100*"), Mode.CONTROL, slowdown_budget=0.1, min_clocks_mhz={MEMORY: 800}),
        GpuOverride(Match(index=3), slowdown_budget=0.0, latency_sensitive=False),
        GpuOverride(Match(index=4), Mode.OBSERVE),
    )
    config = Config(latency_sensitive=True, min_clocks_mhz={MEMORY: 900, IDLE: 700}, gpus=overrides)
    settings = for_card(config, V100)
    assert (settings.mode, settings.slowdown_budget, settings.latency_sensitive) == (Mode.CONTROL, 0, False)
    assert settings.min_clocks_mhz == {MEMORY: 800, IDLE: 700}
    assert config.min_clocks_mhz[MEMORY] == 900


@pytest.mark.parametrize(
    ("card", "name"),
    [
        (make_card("Tesla P100", "pascal", 1328), "pascal"),
        (make_card("NVIDIA GeForce GTX 1080 Ti", "pascal", 1911), "pascal-geforce"),
        (V100, "volta"),
        (make_card("NVIDIA TITAN V", "volta", 1912), "volta"),
        (make_card("Quadro RTX 8000", "turing", 2100), "turing"),
        (make_card("Tesla T4", "turing", 1590), "turing"),
        (make_card("NVIDIA A40", "ampere", 1740), "ampere"),
        (make_card("NVIDIA H100 NVL", "hopper", 1785), "hopper"),
        (make_card("GeForce GTX TITAN Z", "kepler", 876), "generic"),
        (make_card("NVIDIA H100 80GB HBM3", "hopper", 1980), "hopper"),
        (make_card("NVIDIA GeForce RTX 4090", "ada", 3105), "ada"),
        (make_card("NVIDIA L4", "ada", 2040), "ada"),
        (make_card("NVIDIA B200", "blackwell", 1965), "blackwell"),
        (make_card("NVIDIA RTX PRO 6000 Blackwell Server Edition", "blackwell", 2430), "blackwell-rtx"),
        (make_card("NVIDIA GeForce RTX 5090", "blackwell", 3090), "blackwell-rtx"),
    ],
    ids=lambda value: value.name if isinstance(value, Card) else "",
)
def test_every_card_gets_a_complete_and_sound_profile(config, card, name):
    profile = resolve(config, card)
    assert profile.name == name
    assert set(profile.min_clocks_mhz) == set(profile.curves) == set(WorkClass)
    assert {*profile.min_clocks_mhz.values(), *profile.fixed_clocks_mhz.values()} <= set(card.clocks_mhz)
    assert min(profile.min_clocks_mhz.values()) >= card.max_sm_mhz / 2
    assert WorkClass.UNKNOWN not in profile.fixed_clocks_mhz
    for work_class, mhz in profile.fixed_clocks_mhz.items():
        assert profile.min_clocks_mhz[work_class] <= mhz < card.max_sm_mhz
    for curve in profile.curves.values():
        assert curve[-1] == CurvePoint(card.max_sm_mhz, 1, 1)
        for low, high in pairwise(curve):
            assert low.sm_mhz < high.sm_mhz
            assert low.relative_power <= high.relative_power and low.relative_time >= high.relative_time


def test_one_chip_keeps_its_floor_and_another_is_scaled(config):
    def floor_mhz(top_mhz):
        return resolve(config, make_card("", "volta", top_mhz)).min_clocks_mhz[COMPUTE]

    assert floor_mhz(1380) == floor_mhz(1530) == pytest.approx(945, abs=15)
    assert floor_mhz(1912) > 1100


def test_decode_and_collectives_slow_about_as_they_were_measured_to(config):
    h100, a100 = (
        resolve(config, make_card("", "hopper", 1980)),
        resolve(config, make_card("", "ampere", 1410)),
    )
    assert point_at(h100.curves[MEMORY], 1140).relative_time == pytest.approx(1.17, abs=0.03)
    assert 1.24 <= point_at(a100.curves[WorkClass.COMMUNICATION], 900).relative_time <= 1.33


def test_a_curve_is_assumed_if_borrowed_or_scaled_until_a_calibration_replaces_it(config):
    def assumed(card):
        return set(load_profiles(config).assumed_classes(card, for_card(config, card)))

    l40s = make_card("NVIDIA L40S", "ada", 2520)
    assert assumed(V100) == {WorkClass.COMMUNICATION, IDLE}
    assert assumed(l40s) == assumed(make_card("NVIDIA A40", "ampere", 1740)) == set(WorkClass)
    (config.state_dir / "profiles" / "card.yaml").write_text(
        "format: 1\nmatch: {name: '*L40S'}\ncurves: {memory: {1500: {power: 0.7}, 2520: {power: 1}}}"
    )
    assert assumed(l40s) == set(WorkClass) - {MEMORY}


def test_a_card_that_lists_no_clocks_still_gets_a_profile(config):
    assert resolve(config, Card("GPU-a", 0, "old", max_sm_mhz=1000)).min_clocks_mhz[COMPUTE] == 750
    assert set(resolve(config, Card("GPU-a", 0, "virtual")).curves) == set(WorkClass)


def test_the_configurations_clocks_win_and_are_rounded_up(config):
    config = replace(config, fixed_clocks_mhz={MEMORY: 1000, COMPUTE: 1980}, min_clocks_mhz={MEMORY: 5000})
    profile = resolve(config, V100)
    assert profile.fixed_clocks_mhz[MEMORY] == 1005
    assert COMPUTE not in profile.fixed_clocks_mhz
    assert profile.min_clocks_mhz[MEMORY] == 1530


def test_own_profiles_are_laid_over_the_shipped_one_by_specificity(config):
    shipped = resolve(config, V100)
    own, calibrated = config.profile_dir, config.state_dir / "profiles"
    (own / "site.yaml").write_text("match: {architecture: volta}\nmin_clocks_mhz: {memory: 600, idle: 600}")
    (calibrated / "model.yaml").write_text("match: {name: '*V100*'}\nmin_clocks_mhz: {memory: 750}")
    (own / "other.yaml").write_text("match: {uuid: GPU-other}\nmin_clocks_mhz: {compute: 300}")
    (own / ".#site.yaml").write_text("{")
    profile = resolve(config, V100)
    assert profile.name == "model"
    assert profile.min_clocks_mhz == {**shipped.min_clocks_mhz, MEMORY: 750, IDLE: 600}
    assert profile.curves == shipped.curves

    (own / "tie.YML").write_bytes(b"\xef\xbb\xbfmatch: {name: '*v100*'}\r\nmin_clocks_mhz: {MEMORY: 900}\r\n")
    assert resolve(config, V100).min_clocks_mhz[MEMORY] == 900
    (calibrated / "card.yaml").write_text("match: {uuid: GPU-abc}\nmin_clocks_mhz: {memory: 1050}")
    assert resolve(config, V100).min_clocks_mhz[MEMORY] == 1050


def test_a_profile_can_be_chosen_by_name(config):
    def choose(name):
        return resolve(replace(config, gpus=(GpuOverride(Match(index=3), profile=name),)), V100)

    (config.profile_dir / "quiet.yaml").write_text("fixed_clocks_mhz: {compute: 1200}")
    assert resolve(config, V100).name == "volta"
    assert choose("Quiet").fixed_clocks_mhz[COMPUTE] == 1200
    assert COMPUTE not in choose("generic").fixed_clocks_mhz
    with pytest.raises(InputError, match=r"gpus\[0\].profile.*Did you mean 'quiet'"):
        choose("quite")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("novelty: 1\nformat: 2", "in format 2.*Upgrade dvfsd"),
        ("min_clock_mhz: {}", "Did you mean 'min_clocks_mhz'"),
        ("curves: {memory: {900: {power: 0.7}}}", "curves.memory: a curve needs two clocks"),
        ("curves: {idle: {900: {power: 0}, 990: {power: 1}}}", r"curves.idle.900.power: '0' is out of range"),
    ],
)
def test_a_bad_profile_is_named(config, text, message):
    (config.profile_dir / "bad.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"bad\.yaml.*{message}"):
        load_profiles(config)


def test_only_a_broken_profile_dir_is_an_error(config, tmp_path):
    file = tmp_path / "file"
    file.touch()
    assert load_profiles(replace(config, state_dir=file, profile_dir=tmp_path / "absent")).own == ()
    with pytest.raises(InputError, match="Check profile_dir"):
        load_profiles(replace(config, profile_dir=file))


def test_curves_are_interpolated_cut_and_extended():
    curve = (CurvePoint(500, 0.5, 2.0), CurvePoint(1000, 1.0, 1.0))
    assert point_at(curve, 750) == CurvePoint(750, 0.75, 1.5)
    assert point_at(curve, 250) == CurvePoint(250, 0.5, 4.0)
    assert end_at(curve, 750) == (CurvePoint(500, 0.5 / 0.75, 2 / 1.5), CurvePoint(750, 1, 1))
    assert end_at(curve, 2000) == (CurvePoint(500, 0.25, 4), CurvePoint(1000, 0.5, 2), CurvePoint(2000, 1, 1))
