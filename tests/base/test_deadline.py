import threading

from dvfsd.base.deadline import each_in_time


def test_only_a_call_that_hangs_is_said_to_hang():
    never = threading.Event()
    answer, failure, hung = each_in_time([lambda: 7, lambda: {}["key"], never.wait], 0.5)
    never.set()
    assert answer == 7
    assert "KeyError('key')" in str(failure)
    assert "did not answer" in str(hung)
