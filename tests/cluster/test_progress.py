import io
import logging
import sys
from types import SimpleNamespace

from trojscan.run import progress as showing
from trojscan.run.progress import progress, report_stage


def test_a_long_model_gets_log_lines_and_a_short_one_does_not(monkeypatch, caplog):
    now = 0
    monkeypatch.setattr(showing, "time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr(showing, "log", logging.getLogger("shown"))
    caplog.set_level(logging.INFO, "shown")
    with progress("measured", 2) as count:
        now = 9
        report_stage("patches", 0.9)
        count(1)
        for now in (15, 20, 25, 31):
            report_stage("warps", now / 40)
        count(2)
    now = 100
    report_stage("outside", 0.5)
    assert caplog.messages == [
        "measured 1/2 models; this one: warps, 50%",
        "measured 1/2 models; this one: warps, 78%",
        "measured 2/2 models",
    ]


def test_a_terminal_shows_the_stage_under_the_count(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    with progress("measured", 3) as count:
        count(1)
        report_stage("[/odd] name", 0.4)
    assert all(text in terminal.getvalue() for text in ("measured 1/3", "[/odd] name", "40%"))
