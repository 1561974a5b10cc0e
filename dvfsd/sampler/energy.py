"""Energy per window: power is integrated, and corrected now and then from the card's costly counter."""

# The counter moves in steps of 100 ms. Spreading a correction keeps that step out of any one window.
CORRECTION_S = 2.0
# Allows for those steps when judging whether the card could have used what the counter says.
COUNTER_SLACK_S = 0.5


class EnergyMeter:
    def __init__(self, ceiling_w: float) -> None:
        self.from_counter = False
        self._ceiling_w = ceiling_w
        self._last_power_w: float | None = None
        self._origin_j: float | None = None
        self._since_origin_s = 0.0
        self._integrated_j = 0.0  # Since the origin.
        self._owed_j = 0.0  # Counted by the card and not yet reported. It may be negative.

    def add(self, window_s: float, power_w: float | None, counter_j: float | None) -> float | None:
        """The energy used in a window at whose end these were read."""
        known_w = self._last_power_w if power_w is None else power_w
        self._last_power_w = power_w
        integrated_j = (known_w or 0.0) * window_s
        self._integrated_j += integrated_j
        self._since_origin_s += window_s
        if counter_j is not None:
            self._reconcile(counter_j)
        if known_w is None and not self.from_counter:
            return None
        correction_j = max(self._owed_j * min(window_s / CORRECTION_S, 1.0), -integrated_j)
        self._owed_j -= correction_j
        return integrated_j + correction_j

    def _reconcile(self, counter_j: float) -> None:
        if self._origin_j is None:
            self.from_counter = True
        else:
            counted_j = counter_j - self._origin_j
            # A counter that restarted, stuck or leapt says nothing about this stretch: the integral stands.
            self.from_counter = 0 < counted_j <= self._ceiling_w * (self._since_origin_s + COUNTER_SLACK_S)
            if self.from_counter:
                self._owed_j += counted_j - self._integrated_j
        self._origin_j = counter_j
        self._since_origin_s = self._integrated_j = 0.0
