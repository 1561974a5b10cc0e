"""What becomes of a GPU's measurements when its share of the job turns out to be other than was thought."""

from msgspec.structs import replace

from dvfsd.estimate.estimator import Estimator
from dvfsd.estimate.slack import Slack, less_waits

# The model is not refitted when a GPU's share of its job moves by less than this.
SAME_SHARE = 0.03
# A share that moves by more than this outdates what was measured under caps.
NEW_SHARE = 0.15


def note_slack(estimator: Estimator, slack: Slack) -> None:
    before, has_gpm = estimator.slack, estimator.model.expected.has_gpm
    moved = abs(slack.load_ratio - before.load_ratio)
    estimator.slack = slack if moved > SAME_SHARE else replace(before, waits=slack.waits)
    # What was measured under caps, or with the waits left out, does not hold in another part of the job.
    if (slack.waits != before.waits or moved > NEW_SHARE) and (before.waits or estimator.model.measured_mhz):
        estimator.start_again()
    elif slack.waits and not before.waits:
        estimator.forget_mix()
        estimator.rewrite(lambda row: replace(row, amounts=less_waits(row, has_gpm=has_gpm)))
    elif moved > SAME_SHARE:
        estimator.refit()


def forget_waits(estimator: Estimator) -> None:
    """Take the waits that were measured for chance, now that the job's GPUs have turned out to be equal."""
    estimator.rewrite(lambda row: replace(row, busy_s=row.busy_s - row.waited_s, waited_s=0.0))
