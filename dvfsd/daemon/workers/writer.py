"""The name under which the control commands import the empty orders."""

from dvfsd.engine.orders import HANDS_OFF

__all__ = ["HANDS_OFF"]
