import pytest

from dvfsd.config.records import SlowdownOf
from dvfsd.config.schema import Jobs
from dvfsd.jobs.choice import Choice, grant
from dvfsd.jobs.slurm.comment import directives, read_choice
from tests.support.jobs import announced


def choice(comment, **allowed):
    return grant(read_choice(directives(comment)), Jobs(**allowed))


@pytest.mark.parametrize(
    "comment",
    ["dvfsd:10%", "DVFSD: 10 %", "dvfsd=0.1", "run 4, dvfsd:10%, again", "a;dvfsd:10%;b", "'dvfsd:10%'"],
)
def test_a_budget_as_people_type_it(comment):
    assert choice(comment) == Choice(tune=True, slowdown_budget=0.1)


@pytest.mark.parametrize(
    ("comment", "tune"),
    [
        ("dvfsd:off", False),
        ("dvfsd:OFF dvfsd:off", False),
        ("A benchmark, so dvfsd:off.", False),
        ("benchmark (dvfsd:off)", False),
        ("[dvfsd:on]", True),
        ("dvfsd:on", True),
        ("", None),
        ("mydvfsd:off", None),
    ],
)
def test_on_and_off(comment, tune):
    assert choice(comment) == Choice(tune=tune)


@pytest.mark.parametrize(
    "comment",
    [
        "dvfsd:",
        "dvfsd:of",
        "dvfsd:10",
        "dvfsd:-5%",
        "dvfsd:nan",
        "dvfsd:0,5%",
        "dvfsd:on dvfsd:off",
        "dvfsd:$(id)",
        "dvfsd:10%:wall_time",
        "dvfsd:10%:run_time dvfsd:busy_time",
    ],
)
def test_a_malformed_comment_gets_the_default_and_a_warning(comment):
    found = choice(comment)
    assert (found.tune, found.slowdown_budget) == (None, None)
    assert "the default applies" in found.warnings[0]


@pytest.mark.parametrize(("asked", "granted"), [("90%", 0.2), ("unlimited", 0.2), ("0%", 0.02)])
def test_a_budget_is_kept_within_the_operators_bounds(asked, granted):
    found = choice(f"dvfsd:{asked}", min_slowdown_budget=0.02, max_slowdown_budget=0.2)
    assert found.slowdown_budget == granted
    assert f"{granted:.0%}" in found.warnings[0]


def test_the_operator_can_forbid_opting_out():
    found = choice("dvfsd:off", allow_opt_out=False)
    assert found.tune is None
    assert "allow_opt_out" in found.warnings[0]


def test_a_warning_is_one_short_line_without_the_rest_of_the_comment():
    comment = directives("secret project dvfsd:\n\x1b[2J" + "x" * 100_000)
    warning = announced("7", comment=comment).warning(Jobs())
    assert warning.startswith("job 7: ")
    assert warning.isprintable()
    assert len(warning) < 200
    assert "secret" not in warning


@pytest.mark.parametrize(
    ("comment", "budget", "measure"),
    [
        ("dvfsd:10%:run_time", 0.1, SlowdownOf.RUN_TIME),
        ("dvfsd:10%,Run-Time, again", 0.1, SlowdownOf.RUN_TIME),
        ("DVFSD: 10 %:runtime.", 0.1, SlowdownOf.RUN_TIME),
        ("dvfsd:run_time dvfsd:10%", 0.1, SlowdownOf.RUN_TIME),
        ("dvfsd:10%,slowdown_of=run_time", 0.1, SlowdownOf.RUN_TIME),
        ("dvfsd:run_time", None, SlowdownOf.RUN_TIME),
        ("dvfsd:on:busy_time", None, SlowdownOf.BUSY_TIME),
        ("dvfsd:10%,runtime=2h", 0.1, None),  # Another tool's word.
    ],
)
def test_a_measure_as_people_type_it(comment, budget, measure):
    assert choice(comment) == Choice(tune=True, slowdown_budget=budget, slowdown_of=measure)
