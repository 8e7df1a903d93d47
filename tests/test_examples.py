"""Each example runs, on tiny inputs."""

import re
import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import itgen.data
from tests.helpers import ROOT

pytestmark = pytest.mark.slow


@pytest.fixture
def certificate(tmp_path, monkeypatch, capsys):
    def run(name, *words):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        monkeypatch.setattr("pytorch_lightning.seed_everything", torch.manual_seed)
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        output = capsys.readouterr().out
        assert "WARNING" not in output
        return float(re.search(r"^certificate +certificate +\S+ +- +(\S+)", output, re.M)[1])

    return run


def test_the_plain_loop(certificate):
    assert certificate("plain_loop.py", "--steps", 10) < 0.7


def test_the_cnn(certificate, monkeypatch):
    generator = np.random.default_rng(0)
    images = generator.random((100, 1, 28, 28), np.float32)
    rows = SimpleNamespace(inputs=images, targets=generator.integers(10, size=100))
    monkeypatch.setattr(
        itgen.data, "load_split", lambda *_, **__: SimpleNamespace(train=rows, test=rows)
    )
    assert certificate("mnist_lightning.py", "--epochs", 1) > 0.9  # The labels are random.


def test_the_text_encoder(certificate, tmp_path):
    pytest.importorskip("peft")
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=len(words), intermediate_size=8, **sizes)
    transformers.BertModel(config).save_pretrained(tmp_path / "model")
    generator = np.random.default_rng(0)
    lines = [f"{' '.join(generator.choice(words[5:], 5 + i % 7))}\t{i % 2}\n" for i in range(80)]
    for name in ("train.tsv", "test.tsv"):
        (tmp_path / name).write_text("".join(lines))
    assert certificate("sst2_lora.py", tmp_path, "--model", tmp_path / "model") > 0.5
