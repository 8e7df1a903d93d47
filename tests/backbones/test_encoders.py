import json
import shutil
import sys
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

from itgen.errors import InputError
from itgen.models import Features, FeaturesConfig, fit_features
from tests.backbones import tiny

IMAGES = np.random.default_rng(0).integers(256, size=(5, 3, 6, 7), dtype=np.uint8)
PIXELS = IMAGES.astype(np.float32) / 255
TEXTS = np.array([["good w1"], [""], ["dull " * 5000], ["bad w2 w3 w4 w5"]], object)


def plain(backbone, rows, **options):
    config = FeaturesConfig(backbone=str(backbone), center=False, unit_norm=False, **options)
    return fit_features(config, rows[:0])


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("side", [None, 12])
def test_an_image_gives_its_class_token_and_the_mean_of_its_patches(side, tmp_path):
    folder = tiny.save_vit(tmp_path)
    settings = {"image_mean": [0.1, 0.2, 0.3], "image_std": [0.5, 0.4, 0.3], "size": 8}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    size = (side or 8,) * 2
    resized = [Image.fromarray(x.transpose(1, 2, 0)).resize(size, Image.BICUBIC) for x in IMAGES]
    pixels = (np.stack(resized) / 255 - settings["image_mean"]) / settings["image_std"]
    model = transformers.ViTModel.from_pretrained(folder)
    batch = torch.tensor(pixels).float().permute(0, 3, 1, 2)
    states = model(batch, interpolate_pos_encoding=True).last_hidden_state
    features = plain(folder, PIXELS, image_size=side)
    wanted = torch.cat([states[:, 0], states[:, 1:].mean(1)], 1)
    torch.testing.assert_close(features.transform(PIXELS), wanted, atol=1e-4, rtol=0)
    assert torch.equal(features(torch.from_numpy(PIXELS)), features.transform(PIXELS))


def test_a_convolutional_encoder_reads_grey_images_with_frozen_statistics(tmp_path):
    settings = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    folder, grey = tiny.save(tmp_path, transformers.ResNetModel, settings), PIXELS[:, :1]
    found = plain(folder, grey, image_size=16).transform(grey)
    resized = [Image.fromarray(x[0]).resize((16, 16), Image.BICUBIC) for x in IMAGES]
    pixels = (np.stack(resized)[..., None] / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    model = transformers.ResNetModel.from_pretrained(folder)
    wanted = model(torch.tensor(pixels).float().permute(0, 3, 1, 2)).pooler_output.flatten(1)
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_a_text_gives_the_mean_of_its_tokens(bert):
    tokenizer = transformers.AutoTokenizer.from_pretrained(bert)
    tokens = tokenizer(
        list(TEXTS[:, 0]), padding=True, truncation=True, max_length=32, return_tensors="pt"
    )
    mask = tokens["attention_mask"][..., None]
    states = transformers.AutoModel.from_pretrained(bert)(**tokens).last_hidden_state
    wanted = (states * mask).sum(1) / mask.sum(1)
    torch.testing.assert_close(plain(bert, TEXTS).transform(TEXTS), wanted, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_encoder_of_a_pair_needs_no_decoder(bert, tmp_path):
    settings = transformers.T5Config(vocab_size=300, d_model=8, d_kv=4, d_ff=8, num_layers=1)
    folder = tiny.save(
        shutil.copytree(bert, tmp_path / "t5"), transformers.T5EncoderModel, settings
    )
    tokens = transformers.AutoTokenizer.from_pretrained(folder)("good w1", return_tensors="pt")
    states = transformers.T5EncoderModel.from_pretrained(folder)(tokens["input_ids"])[0]
    torch.testing.assert_close(plain(folder, TEXTS).transform(TEXTS[:1]), states.mean(1))


@pytest.mark.parametrize("text", [False, True])
def test_no_bit_of_an_embedding_depends_on_another_row(text, vit, bert, cache):
    rows = np.array(tiny.reviews(10), object)[:, :1] if text else PIXELS
    features = plain(bert if text else vit, rows)
    together = features.transform(rows)
    for k in range(len(rows)):
        shutil.rmtree(cache)
        assert torch.equal(features.transform(rows[k : k + 1])[0], together[k])


def test_a_text_weighs_as_much_as_the_other_columns_of_the_reserved_rows(bert):
    numbers = np.random.default_rng(0).normal(size=(20, 3))
    rows = np.array(
        [[*x, text] for x, (text, _) in zip(numbers, tiny.reviews(20), strict=True)], "O"
    )
    features = fit_features(FeaturesConfig(backbone=bert, unit_norm=False), rows)
    mapped = Features.from_state(features.to_state()).transform(rows).numpy()
    np.testing.assert_allclose(mapped[:, -3:], numbers - numbers.mean(0), atol=1e-5)
    assert mapped[:, :-3].var(0).sum() == pytest.approx(numbers.var(0).sum(), rel=1e-4)


def test_a_folder_is_pinned_by_its_files(tmp_path):
    state = plain(tiny.save_vit(tmp_path / "model"), PIXELS).to_state()
    assert state["config"]["revision"].startswith("sha256:")
    tiny.save_vit(tmp_path / "model", seed=1)
    with pytest.raises(InputError, match="not those of the encoder"):
        Features.from_state(state).transform(PIXELS)
    shutil.rmtree(tmp_path / "model")
    with pytest.raises(InputError, match="there is no folder"):
        Features.from_state(state).transform(PIXELS)


def test_an_encoder_that_computes_something_else_is_refused(vit):
    state = plain(vit, PIXELS).to_state()
    state["backbone"]["probe"] *= 1.01
    with pytest.raises(InputError, match="no longer computes"):
        Features.from_state(state).transform(PIXELS)


def test_a_name_is_pinned_to_its_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    repository = tmp_path / "models--maker--tiny"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        folder = tiny.save_vit(repository / "snapshots" / commit, seed)
        Path(folder, "preprocessor_config.json").write_text("{}")
        (repository / "refs" / "main").write_text(commit)
        return plain("maker/tiny", PIXELS)

    first = publish("a" * 40, seed=0)
    before = first.transform(PIXELS)
    second = publish("b" * 40, seed=1)
    assert (first.config.revision, second.config.revision) == ("a" * 40, "b" * 40)
    assert not torch.allclose(second.transform(PIXELS), before)
    shutil.rmtree(tmp_path / "cache")
    assert torch.equal(Features.from_state(first.to_state()).transform(PIXELS), before)
    with pytest.raises(InputError, match=r"cannot load the encoder maker/other .* Check the name"):
        plain("maker/other", PIXELS)


@pytest.mark.parametrize("known", [False, True])
def test_code_that_comes_with_a_model_never_runs(known, tmp_path):
    folder, marker = tiny.save_vit(tmp_path / "model"), tmp_path / "ran"
    Path(folder, "own.py").write_text(f"open({str(marker)!r}, 'w')")
    classes = {"AutoConfig": "own.Settings", "AutoModel": "own.Model"}
    edit_config(folder, auto_map=classes, model_type="vit" if known else "own")
    if known:
        assert plain(folder, PIXELS).output_shape == (24,)
    else:
        with pytest.raises(InputError, match="code of its own, which itgen never runs"):
            plain(folder, PIXELS)
    assert not marker.exists()


def test_only_weights_that_the_embedding_reads_must_be_there(tmp_path):
    folder = tiny.save_vit(tmp_path / "model", kind=transformers.ViTForImageClassification)
    assert plain(folder, PIXELS).transform(PIXELS).isfinite().all()  # It has no pooler.
    weights = load_file(path := Path(folder, "model.safetensors"))
    save_file({k: x.clone() for k, x in weights.items() if "cls_token" not in k}, path)
    with pytest.raises(InputError, match="incomplete"):
        plain(folder, PIXELS)


def test_an_encoder_that_is_random_is_refused(tmp_path):
    folder = tiny.save_vit(tmp_path, kind=transformers.ViTMAEModel, mask_ratio=0.5)
    with torch.random.fork_rng(), pytest.raises(InputError, match="different output each time"):
        torch.manual_seed(0)
        plain(folder, PIXELS, image_size=32)


def test_refusals_name_the_fix(vit, bert, tmp_path):
    mute = shutil.copytree(bert, tmp_path / "mute", ignore=shutil.ignore_patterns("tok*", "voc*"))
    cut = shutil.copytree(vit, tmp_path / "cut")
    (cut / "model.safetensors").write_bytes(b"cut")
    few = transformers.BertConfig(vocab_size=50, intermediate_size=8, **tiny.SIZES)
    for backbone, rows, message in [
        (bert, PIXELS, "an image encoder"),
        (vit, TEXTS, "a text encoder"),
        (vit, np.zeros((3, 4)), r"data\.text"),
        (mute, TEXTS, r"tokenizer.*save_pretrained"),
        (
            tiny.save(shutil.copytree(bert, tmp_path / "few"), transformers.BertModel, few),
            TEXTS,
            "more tokens",
        ),
        (cut, PIXELS, "save_pretrained"),
        (tmp_path / "none", PIXELS, "there is no folder"),
    ]:
        with pytest.raises(InputError, match=message):
            plain(backbone, rows)
    with pytest.raises(InputError, match=r"within \[0, 1\]"):
        plain(vit, PIXELS).transform(IMAGES)
    with pytest.raises(InputError, match=r"features\.backbone"):
        fit_features(FeaturesConfig(), TEXTS)
    with pytest.raises(InputError, match="wavelets"):
        FeaturesConfig(backbone=vit, kind="wavelets")


def test_a_missing_library_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install 'itgen\[pretrained\]'"):
        plain(tmp_path, PIXELS)


def test_images_are_resized_without_an_encoder():
    config = FeaturesConfig(image_size=1, center=False, unit_norm=False)
    found = fit_features(config, PIXELS[:, :, :2, :2]).transform(PIXELS[:, :, :2, :2])
    np.testing.assert_allclose(found[..., 0, 0], PIXELS[:, :, :2, :2].mean((2, 3)), rtol=1e-5)
