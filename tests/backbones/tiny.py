"""Encoders with random weights, and small sets of images and texts for them."""

import numpy as np
import torch
import transformers
from PIL import Image

GOOD, BAD = ["good", "great", "fine"], ["bad", "dull", "poor"]
WORDS = [*GOOD, *BAD, *(f"w{k}" for k in range(200))]
SIZES = {"hidden_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}


def save(folder, kind, settings, seed=0):
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        kind(settings).save_pretrained(folder)
    return str(folder)


def save_vit(folder, seed=0, kind=transformers.ViTModel, **options):
    sizes = SIZES | {"intermediate_size": 8, "image_size": 8, "patch_size": 4}
    return save(folder, kind, kind.config_class(initializer_range=0.3, **sizes, **options), seed)


def save_bert(folder, seed=0, kind=transformers.BertModel):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
    numbered = {word: k for k, word in enumerate(vocabulary)}
    transformers.BertTokenizer(vocab=numbered).save_pretrained(folder)
    sizes = SIZES | {"intermediate_size": 8, "max_position_embeddings": 34}
    return save(folder, kind, transformers.BertConfig(vocab_size=len(numbered), **sizes), seed)


def reviews(count, seed=0):
    """Pairs of a text and its label."""
    random = np.random.default_rng(seed)
    return [
        (" ".join([*random.choice(moods, 5), *random.choice(WORDS[6:], 4 + k % 5)]), label)
        for k in range(count)
        for moods, label in [((GOOD, "pos"), (BAD, "neg"))[random.integers(2)]]
    ]


def write_tsv(path, rows):
    path.write_text("".join("\t".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")
    return str(path)


def write_images(folder, count, seed=0, classes=("blue", "red")):
    """Noise of mixed sizes, in which one colour is brighter."""
    random = np.random.default_rng(seed)
    for k in range(count):
        name = classes[k % len(classes)]
        pixels = random.integers(120, size=(3, 4, 3), dtype=np.uint8)
        pixels[:, :, 0 if name == "red" else 2] += 130
        (folder / name).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize((12 + k % 5, 9 + k % 3)).save(folder / name / f"{k}.png")
    return str(folder)
