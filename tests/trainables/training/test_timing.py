import numpy as np
import pytest

from trainables.training.timing import DeviceClock, RunTimer


@pytest.mark.parametrize("seed", range(5))
def test_timers_match_a_tick_by_tick_division_of_device_time(seed):
    rng, now = np.random.default_rng(seed), [0]
    clock = DeviceClock(lambda: now[0])
    timers, is_running, expected = [RunTimer(clock) for _ in range(4)], np.zeros(4, bool), np.zeros(4)
    for _ in range(200):
        index = rng.integers(4)
        is_running[index] = rng.random() < 0.6
        timers[index].start_timing() if is_running[index] else timers[index].stop_timing()
        for _ in range(rng.integers(4)):
            now[0] += 1
            expected[is_running] += 1 / max(1, is_running.sum())
        if rng.random() < 0.1:
            with clock.pause_timers():
                now[0] += 100
    assert [timer.seconds for timer in timers] == pytest.approx(expected)
