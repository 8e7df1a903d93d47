import pytest


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of cached features, which no test shares with another or with the user."""
    monkeypatch.setenv("ITGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "features"
