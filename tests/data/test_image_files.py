"""Image files beside arrays of another scale, and pictures that belong together."""

import numpy as np
import pytest
from PIL import Image

from itgen import InputError
from itgen.data import DataConfig, Encoder, load_split

PIXELS = np.random.default_rng(0).integers(240, size=(120, 8, 8), dtype=np.uint8)


def test_files_are_scaled_as_an_array_of_their_pixels_is_or_refused(tmp_path):
    Image.fromarray(PIXELS[0]).save(path := tmp_path / "new.png")
    for brightest, factor in [(255, 1), (250, 1), (1, 1 / 255)]:
        encoder = Encoder(image_shape=(1, 8, 8), brightest=brightest)
        expected = encoder.encode(PIXELS[:1, None] * float(factor))
        np.testing.assert_allclose(encoder.encode_file(path), expected, atol=1e-6)
    for scale in ({"brightest": 187.0}, {"brightest": 4080.0}, {"darkest": -1.0}):
        with pytest.raises(InputError, match="as an npz file"):
            Encoder(image_shape=(1, 8, 8), **scale).encode_file(path)


@pytest.mark.parametrize(
    ("place", "picture", "warning"),
    [
        (lambda k: f"patient {k // 4}/{k}.png", lambda k: PIXELS[k], "30 folders"),
        (lambda k: f"{k}.png", lambda k: PIXELS[k // 4] + k % 4, "near copies"),
        (lambda k: f"year {k % 3}/{k}.png", lambda k: PIXELS[k], None),
    ],
)
def test_pictures_that_belong_together_are_warned_of(tmp_path, place, picture, warning):
    for k in range(120):
        path = tmp_path / "ab"[k // 4 % 2] / place(k)
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(picture(k)).save(path)
    found = load_split(DataConfig(path=str(tmp_path)), seed=0).warnings
    assert [warning in text for text in found] == [True] * bool(warning)
