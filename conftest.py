"""Settings that the notebooks' check shares with the tests."""

import os

os.environ |= {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "HF_HUB_VERBOSITY": "error", "TQDM_DISABLE": "1"}
os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # for tests that import the runtime before the library


def pytest_collectstart(collector):
    if hasattr(collector, "skip_compare"):
        # nbval compares each view's text form. Pictures hold digits that differ between processors, and
        # stderr holds what native libraries say about the machine.
        collector.skip_compare += ("text/html", "stderr")
