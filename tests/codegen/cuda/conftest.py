import pytest


@pytest.fixture(autouse=True)
def checking_mode(monkeypatch):
    monkeypatch.setenv("TCC_SIM_CHECK", "1")
