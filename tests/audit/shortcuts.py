"""Fixtures that skip slow parts of a report, for tests that are about something else."""

import pytest

from jaxunlearn.audit import assembly
from jaxunlearn.audit.attacks import starting_kit
from jaxunlearn.audit.reporting import charts
from jaxunlearn.audit.verdict import distances, membership


@pytest.fixture
def quick_reports(monkeypatch):
    """The starting kit's attack is fitted once in place of ten times, and the page's charts are blank."""
    monkeypatch.setattr(starting_kit, "_SPLITS", 1)
    for name in ("histogram", "roc"):
        monkeypatch.setattr(charts, name, lambda *_: "data:,")


@pytest.fixture
def verdict_only(monkeypatch):
    """Without the figures that no verdict rests on. The audit must have references."""
    monkeypatch.setattr(assembly, "_kit_accuracy", lambda *_: None)
    monkeypatch.setattr(membership.Attacked, "record", lambda _: None)
    monkeypatch.setattr(distances, "distances", lambda *_: {})
