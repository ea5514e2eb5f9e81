import threading
import time

import pytest

from stallwart.util.background import BackgroundCall


def test_a_background_call_that_works_is_waited_for_and_one_that_is_blocked_is_not():
    def work():
        end = time.monotonic() + 1
        while time.monotonic() < end:
            time.sleep(0.001)
        return "done"

    assert BackgroundCall(work).result_unless_stalled(0.5) == "done"
    with pytest.raises(TimeoutError, match=r"within 0\.1 s"):
        BackgroundCall((released := threading.Event()).wait).result_unless_stalled(0.1)
    released.set()
