import dataclasses
import os

import numpy as np
import pytest
import torch

from itgen.models import FeaturesConfig, feature_cache, fit_features
from itgen.models import features as features_module

CONFIG = FeaturesConfig(kind="wavelets", center=False)
IMAGES = np.random.default_rng(0).random((10, 1, 8, 8), dtype=np.float32)


@pytest.fixture(autouse=True)
def cache_small_blocks(monkeypatch):
    monkeypatch.setattr(features_module, "_FEWEST_CACHED_VALUES", 0)


def check(images=IMAGES, config=CONFIG):
    """`transform`, which uses the cache, must agree with a plain call, which never does."""
    features = fit_features(config, images)
    assert torch.equal(features.transform(images), features(torch.tensor(images)))


def test_a_second_transform_computes_nothing(cache, monkeypatch):
    features = fit_features(CONFIG, IMAGES)
    first = features.transform(IMAGES)
    monkeypatch.delattr(features_module, "scatter")
    assert torch.equal(features.transform(IMAGES), first)
    assert len(list(cache.iterdir())) == 1


def test_other_rows_and_settings_get_their_own_blocks(cache):
    changed = IMAGES.copy()
    changed[-1, 0, -1, -1] = 0
    for images in (IMAGES, changed, IMAGES[::-1].copy(), IMAGES.reshape(10, 1, 4, 16)):
        check(images)
    for change in ({"power": 0.5}, {"align": True}, {"grid": 3}, {"frequency": 0.3}):
        check(config=dataclasses.replace(CONFIG, **change))
    # One scale of 24 angles has as many channels as two scales of 4.
    check(config=dataclasses.replace(CONFIG, angles=24, scales=1))
    assert len(list(cache.iterdir())) == 9


@pytest.mark.parametrize(
    "damage",
    [lambda b: b"", lambda b: b[:-9], lambda b: b + b"x", lambda b: b[:40] + b"oops" + b[44:]],
)
def test_a_damaged_block_is_replaced(cache, damage):
    check()
    (path,) = cache.iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    check()
    assert path.read_bytes() == whole


def test_a_cache_that_cannot_be_written_is_done_without(cache):
    cache.parent.write_text("a file, not a folder")
    check()
    assert cache.parent.read_text() == "a file, not a folder"


def test_the_least_recently_used_block_goes_first(cache, monkeypatch):
    check()
    (used_again,) = cache.iterdir()
    monkeypatch.setattr(feature_cache, "_MOST_BYTES", 2 * used_again.stat().st_size)
    check(IMAGES / 2)
    (unused,) = set(cache.iterdir()) - {used_again}
    foreign = cache / "notes.txt"
    foreign.write_text("not a block")
    for seconds, path in enumerate([foreign, used_again, unused]):
        os.utime(path, (seconds, seconds))
    check()
    check(IMAGES / 3)
    assert [path.exists() for path in (foreign, used_again, unused)] == [True, True, False]
