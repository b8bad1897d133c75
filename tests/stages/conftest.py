import pytest

from tests.net.conftest import lib  # noqa: F401
from weldnn.net.programs import Programs


@pytest.fixture
def planned(monkeypatch):
    """The name of each stage that has been planned."""
    names, plan = [], Programs._stage

    def planning(*arguments, **named):
        names.append((entry := plan(*arguments, **named)).name)
        return entry

    monkeypatch.setattr(Programs, "_stage", planning)
    return names
