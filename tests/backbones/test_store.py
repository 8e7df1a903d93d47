import contextlib
import itertools
import sqlite3

import numpy as np
import pytest
import torch

from itgen.models import FeaturesConfig, fit_features
from itgen.models.backbones import backbone
from itgen.models.backbones.embedders import Embedder

ROWS = np.array([[f"w{k} good"] for k in range(8)], object)


@pytest.fixture
def features(bert):
    return fit_features(FeaturesConfig(backbone=bert, center=False), ROWS[:0], progress=True)


def change(cache, statement):
    with contextlib.closing(sqlite3.connect(next(cache.iterdir()))) as database, database:
        database.execute(statement)


def test_each_row_is_embedded_once_whatever_the_split(features, bert, embedded, capsys):
    first = features.transform(ROWS[[0, 1, 2, 3, 3]])
    fit_features(FeaturesConfig(backbone=bert, whiten=2), ROWS[2:6])
    assert torch.equal(features.transform(ROWS[::-1])[-1], first[0])
    assert sorted(embedded) == list(ROWS[:, 0])
    assert capsys.readouterr().err.endswith("Embedding: 6 of 8 rows\nEmbedding: 8 of 8 rows\n")


def test_rows_are_saved_while_others_are_still_to_come(features, cache, monkeypatch):
    saved, embed = [], Embedder.embed

    def watching(self, rows):
        for result in embed(self, rows):
            with contextlib.closing(sqlite3.connect(next(cache.iterdir()))) as database:
                saved.append(database.execute("SELECT count(*) - 1 FROM embeddings").fetchone()[0])
            yield result

    monkeypatch.setattr(Embedder, "embed", watching)
    monkeypatch.setattr(backbone, "_SAVE_SECONDS", -1)
    features.transform(ROWS[:4])
    assert saved == [0, 1, 2, 3]


def test_an_interrupted_embedding_goes_on_where_it_stopped(features, embedded, monkeypatch):
    embed = Embedder.embed

    def stopping(self, rows):
        yield from itertools.islice(embed(self, rows), 5)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Embedder, "embed", stopping)
        features.transform(ROWS)
    features.transform(ROWS)
    assert embedded == list(ROWS[:, 0])


@pytest.mark.parametrize("damage", ["entry", "swap", "probe", "file", "cut"])
def test_damage_is_computed_again_once(damage, features, cache, embedded):
    before, path = features.transform(ROWS), next(cache.iterdir())
    if damage == "entry":
        change(cache, "UPDATE embeddings SET vector = zeroblob(48) WHERE rowid = 3")
    elif damage == "swap":
        source = "SELECT vector, checksum FROM embeddings WHERE rowid = 4"
        change(cache, f"UPDATE embeddings SET (vector, checksum) = ({source}) WHERE rowid = 3")
    elif damage == "probe":
        with contextlib.closing(features.backbone.open_store()) as store:
            store.put({b"probe": 2 * features.backbone.probe})
    else:
        path.write_bytes(b"x" * 5000 if damage == "file" else path.read_bytes()[:17_000])
    embedded.clear()
    for _ in range(2):
        assert torch.equal(features.transform(ROWS), before)
    assert len(embedded) == (1 if damage in ("entry", "swap") else len(ROWS))


def test_a_cache_that_cannot_be_written_is_done_without(features, tmp_path, monkeypatch):
    before = features.transform(ROWS)
    (tmp_path / "file").touch()
    monkeypatch.setenv("ITGEN_CACHE", str(tmp_path / "file"))
    assert torch.equal(features.transform(ROWS), before)
