"""Follows one job on one GPU: gathers its rows, drops them when the work changes, and refits the model.

A window is about a second of readings, and a row is a sum of windows under one cap. A reference is a busy row
with no cap. Amounts are the bytes and cycles of work that the counters show, and busy time that no counter
explains is opaque.

The model predicts time and power from the amounts, with the card's profile as its prior. A curve is the model
applied to one mix of amounts. GPM is NVML's set of fine counters, which Hopper and later cards have.
"""

import math
from collections.abc import Callable

from msgspec.structs import replace

from dvfsd.config.records import SlowdownOf
from dvfsd.estimate.change import find_change
from dvfsd.estimate.clocks import UncappedClocks
from dvfsd.estimate.curve import Curve
from dvfsd.estimate.followed import FollowedKind
from dvfsd.estimate.model import Model
from dvfsd.estimate.prior import Expected
from dvfsd.estimate.records import Subject
from dvfsd.estimate.rows import ROW_S, Row, added, with_window
from dvfsd.estimate.slack import Slack, less_waits
from dvfsd.estimate.throttles import Throttles
from dvfsd.gpu.records import Counter, Lever
from dvfsd.sampler.records import Amounts, Observation, WorkDone

# A fit costs as much as twenty polls. So routine fits are apart by this share of the time since the first
# busy row, up to this many seconds. The share is just under a half, since half of that time is often a whole
# number of windows. Rounding would then decide whether the fit comes at that window or the next.
REFIT_AGE_SHARE, REFIT_S = 0.49, 30.0
# A model with no rows under a cap serves only to predict a saving, so it waits this much longer.
PREDICTION_AGE_SHARE, PREDICTION_REFIT_S = 0.74, 120.0
# Such a model is tested for a change in the work only this often, and any other at the end of every row.
PREDICTION_TEST_S = 15.0
# The mix of work that a cap is chosen for is a mean with this time constant.
MIX_S = 150.0
# A phase may begin with one odd window. So its curve is renewed whenever the work that is summed in its mix
# has grown by this factor.
MIX_GROWTH = 1.5
# After a pause of this length, the work warms up for as long again, and its progress is no fair sample.
OPENING_S = 5.0
# A new source of counters, or work too brief to measure, is believed after this many windows in a row.
PERSISTENT_WINDOWS = 3


class Estimator:
    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        # How often the baseline, which is the work's behaviour with no cap, has changed. When this rises, the
        # policy takes its earlier estimates as final, since the new model does not describe that work.
        self.changes = 0
        self.dropped_s = -math.inf  # When the rows were last dropped.
        self.missed_s = 0.0  # The total delay that came to light only when a change in the work was found.
        self.latest = Amounts(opaque=1.0)  # The amounts in the last busy window.
        self.slack = Slack()  # This is set by the policy, if the GPU waits for another.
        self._mix = Amounts()
        self._rows: list[Row] = []
        self._clocks = UncappedClocks.of(subject.card)
        self._throttles = Throttles()
        self._followed = FollowedKind()  # The kind of work that is modelled, if the job has several.
        self._from_gpm = Counter.GPM in subject.card.counters
        # These count windows in a row: those with too little work, and those from the other counters.
        self._faint_windows = self._odd_windows = 0
        self._began_s = math.inf  # When the oldest busy row began.
        self._fitted_s = self._tested_s = self._busy_until_s = self._resumed_s = -math.inf
        self.model = self._fitted()
        self.curve = self.curve_for(self.latest)  # This curve is for the recent mix of work.

    def curve_for(self, amounts: Amounts) -> Curve:
        return Curve(self.model, amounts, self.subject.slowdown_of, self._throttles.heat)

    def follow(self, subject: Subject) -> None:
        """Take up the GPU's settings, and refit if its profile or its budget's measure has changed."""
        before, self.subject = self.subject, subject
        if (subject.profile, subject.slowdown_of) != (before.profile, before.slowdown_of):
            self.refit()

    def refit(self) -> None:
        self.model = self._fitted()
        self._fitted_s = self._rows[-1].end_s if self._rows else -math.inf
        self.curve = self.curve_for(self._mix if any(self._mix) else self.latest)

    def _fitted(self) -> Model:
        card, profile = self.subject.card, self.subject.profile
        expected = Expected(
            card, profile, self._clocks, has_gpm=self._from_gpm, load_ratio=self.slack.load_ratio
        )
        return Model(self._rows, expected)

    def begin_phase(self) -> None:
        """Forget the recent mix in favour of the last window's."""
        self._mix = self.latest
        self.curve = self.curve_for(self._mix)

    def forget_mix(self) -> None:
        self._mix = Amounts()

    def rewrite(self, change: Callable[[Row], Row]) -> None:
        """Change every row, and refit."""
        self._rows = list(map(change, self._rows))
        self.refit()

    def start_again(self) -> None:
        """Drop all of the rows."""
        self.dropped_s = self._busy_until_s
        self._rows, self._mix, self._began_s = [], self.latest, math.inf
        self._clocks, self._throttles.bound_by_power = UncappedClocks.of(self.subject.card), False
        self.changes += 1
        self.refit()

    def add(
        self,
        seen: Observation,
        work: WorkDone,
        cap_mhz: int | None,
        *,
        job_busy_s: float,
        attributable: bool,
        shows_power: bool = True,
    ) -> None:
        """Take in a window, and refit the model if that is due.

        `job_busy_s` is above the GPU's own busy time if it waited for another GPU. `attributable` says that
        no other GPU's cap can have set the pace, and `shows_power` that its power is a fair sample.
        """
        now_s = seen.end_s
        if not self._has_usual_source(work):
            return
        cap_mhz = self._note_throttles(seen, work, cap_mhz)
        if work.is_busy:
            work = self._as_modelled(work, cap_mhz, is_reference=cap_mhz is None and attributable)
            self._note_work(work, cap_mhz, now_s)
        elif work.busy_s:
            self._note_faint_work()
        whole = now_s != self._resumed_s  # The first window began before the work did.
        window = Row(
            cap_mhz=cap_mhz,
            attributable=attributable and whole,
            shows_power=shows_power and whole,
            shows_progress=not work.is_busy or now_s - self._resumed_s >= OPENING_S,
            end_s=now_s,
            seconds=work.seconds,
            busy_s=job_busy_s,
            waited_s=job_busy_s - work.busy_s,
            energy_j=work.energy_j,
            amounts=work.amounts,
            bytes_only=work.bytes_only,
            flops=work.flops,
            saturated_s=work.saturated_share * work.busy_s,
            rounding_s=work.rounding * work.busy_s,
        )
        self._rows = with_window(self._rows, window)
        only_predicts = not (cap_mhz or self.model.measured_mhz)
        tested_lately = only_predicts and now_s - self._tested_s < PREDICTION_TEST_S
        if self._rows[-1].seconds >= ROW_S and not tested_lately:
            self._tested_s = now_s
            self._drop_outdated_rows()
        share, longest_s = (
            (PREDICTION_AGE_SHARE, PREDICTION_REFIT_S) if only_predicts else (REFIT_AGE_SHARE, REFIT_S)
        )
        due = work.is_busy and now_s - self._fitted_s >= min(share * (now_s - self._began_s), longest_s)
        # An idle window causes a refit only if the model has no row like it, such as one under this cap.
        if due or not (work.is_busy or any(row.key == window.key for row in self.model.rows)):
            self.refit()

    def _has_usual_source(self, work: WorkDone) -> bool:
        """Whether the window comes from the same counters as the rows. If others persist, start again.

        GPM and utilization.memory count on different scales, so a model has rows from only one of them.
        """
        self._odd_windows = 0 if work.from_gpm == self._from_gpm else self._odd_windows + 1
        if self._odd_windows >= PERSISTENT_WINDOWS:
            self._from_gpm, self._odd_windows, self._followed = work.from_gpm, 0, FollowedKind()
            self.start_again()
        return not self._odd_windows

    def _note_throttles(self, seen: Observation, work: WorkDone, cap_mhz: int | None) -> int | None:
        """Note the card's power limit and heat, and return the lower of dvfsd's cap and the heat's."""
        throttles, heat = self._throttles, self._throttles.heat
        # A power limit that dvfsd sets in place of a clock cap does not move the baseline.
        stands_for_cap = seen.setting.power_limit_w and self.subject.lever is Lever.POWER_LIMIT
        drawn_w = self.model.references.energy_j / (self.model.references.seconds or 1.0)
        if not stands_for_cap and throttles.limit_outdates(seen.power_limit_w, max(drawn_w, work.power_w)):
            self.start_again()
        cap_mhz = throttles.effective_cap_mhz(work, cap_mhz, seen.end_s)
        if (heat is None) != (throttles.heat is None):
            self.changes += 1
            self.refit()
        return cap_mhz

    def _as_modelled(self, work: WorkDone, cap_mhz: int | None, *, is_reference: bool) -> WorkDone:
        """The window as the model takes it: wholly opaque, unless it is of the kind that is modelled."""
        if self.slack.waits:
            work = replace(work, amounts=less_waits(work, has_gpm=self._from_gpm))
            # Without GPM, the kind of work is told from utilization.memory, which the waits also lower. So
            # kinds are not told apart, and the bytes of every window are modelled.
            if not self._from_gpm:
                return work
        if is_reference:
            before, self._followed = self._followed, self._followed.with_reference(work)
            # The rows describe the kind that was followed so far, and are of no use for another.
            if before.is_left_for(self._followed, work):
                self.start_again()
        stretch = self.model.stretch(cap_mhz)
        self._followed = self._followed.with_window(work, stretch)
        if self._followed.follows(work, stretch):
            return work
        opaque = Amounts(opaque=work.busy_cycles)
        return replace(work, amounts=opaque, bytes_only=opaque, rounding=0.0, saturated_share=0.0)

    def _note_work(self, work: WorkDone, cap_mhz: int | None, now_s: float) -> None:
        if now_s - self._busy_until_s > OPENING_S:
            self._resumed_s = now_s
        self._began_s, self._busy_until_s, self._faint_windows = min(self._began_s, now_s), now_s, 0
        self.latest, self._mix = work.amounts, added(work.amounts, self._mix, math.exp(-work.seconds / MIX_S))
        if sum(self._mix) > MIX_GROWTH * sum(self.curve.amounts):
            self.curve = self.curve_for(self._mix)
        if cap_mhz is None:
            self._clocks = self._clocks.with_window(work, now_s, self.subject.card)

    def _note_faint_work(self) -> None:
        """Count a window whose work is too brief to measure. Several in a row begin a phase of opaque work.

        One or two such windows are only the ends of a burst.
        """
        self._faint_windows += 1
        if self._faint_windows == PERSISTENT_WINDOWS:
            self.latest = Amounts(opaque=1.0)
            self.begin_phase()

    def _drop_outdated_rows(self) -> None:
        """If the work has changed, drop all of the rows, or only their power or progress if the rest fits."""
        of_progress = self.subject.slowdown_of is SlowdownOf.RUN_TIME
        if not (change := find_change(self.model, self._rows, of_progress=of_progress)):
            return
        # If the power limit held the references back, work that now draws less would run faster than they
        # did with no cap. So a fall in power then outdates every row, though the busy time still fits.
        if change.busy_s or (change.energy_j < 0 and self._throttles.bound_by_power):
            self.missed_s += max(change.busy_s, 0.0) if self._rows[-1].cap_mhz else 0.0
            self.start_again()
            return
        # The work keeps its pace on the GPU, so the old rows lose only what no longer fits. The change came
        # at some time within the rows that show it, so the later half of them, rounded up, count as new.
        old, new = self._rows[: -change.rows // 2], self._rows[-change.rows // 2 :]
        if change.energy_j:
            old = [replace(row, shows_power=False) for row in old]
        if change.progress_s:
            old = [replace(row, shows_progress=False) for row in old]
            self.missed_s += max(-change.progress_s, 0.0) if self._rows[-1].cap_mhz else 0.0
            self.changes += 1
        self._rows = old + new
        self.refit()
