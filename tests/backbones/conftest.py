import pytest

from itgen.models.backbones.embedders import Embedder
from tests.backbones import tiny


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ITGEN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "embeddings"


@pytest.fixture(scope="session")
def vit(tmp_path_factory):
    return tiny.save_vit(tmp_path_factory.mktemp("vit"))


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return tiny.save_bert(tmp_path_factory.mktemp("bert"))


@pytest.fixture
def embedded(monkeypatch):
    """The rows that have gone through an encoder."""
    done, embed = [], Embedder.embed

    def recording(self, rows):
        for position, vector in embed(self, rows := list(rows)):
            done.append(rows[position])
            yield position, vector

    monkeypatch.setattr(Embedder, "embed", recording)
    return done
