import pytest

from jaxenc.storage import connections, failures


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(failures, "FIRST_PAUSE", 0.001)
    yield
    connections.pool.clear()
