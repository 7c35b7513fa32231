from types import SimpleNamespace

import pytest

from workbench.course import timing


def test_a_busy_moment_does_not_decide_a_race(monkeypatch):
    now = 0.0
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now))

    def taking(seconds):
        def work():
            nonlocal now
            now += seconds * (10 if now < 0.2 else 1)

        return work

    assert timing.race({"quick": taking(0.001), "slow": taking(0.002)}) == pytest.approx({"quick": 1, "slow": 2})
