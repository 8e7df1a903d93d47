"""Rows, inputs and outputs of any structure give the run that plain tensors give."""

import dataclasses
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from itgen import InputError
from itgen.sgld.precision import full_precision
from tests.helpers import blobs, flat, looped_gradients, make_accountant, mlp, train

Named = namedtuple("Named", "logits name nothing")


@dataclasses.dataclass(frozen=True)
class Record:
    logits: torch.Tensor
    name: str
    nothing: None


class Wrapped(nn.Module):
    def __init__(self, function, *middle):
        super().__init__()
        self.inner, self.function = mlp(*middle), function

    def forward(self, *args, **kwargs):
        return self.function(self.inner, *args, **kwargs)


def result(model, data=None, **options):
    report = train(make_accountant(model, data, clip_norm=1, **options), 2).report()
    return report.train_error, report.bounds["certificate"].information


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Named, Record])
@pytest.mark.parametrize("middle", [nn.Identity, nn.PReLU])
def test_inputs_and_outputs_keep_their_types_and_fields(kind, middle):
    def forward(inner, x):
        assert (type(x), x.nothing, len(x.name)) == (kind, None, len(x.logits))
        return kind(inner(x.logits), "scores", None)

    def loss_fn(outputs, targets):
        assert (type(outputs), outputs.name, outputs.nothing) == (kind, "scores", None)
        return F.cross_entropy(outputs.logits, targets)

    rows = [(kind(x, f"row {i}", None), y) for i, (x, y) in enumerate(blobs(12))]
    plain = result(mlp(middle()), blobs(12))
    assert result(Wrapped(forward, middle()), rows, loss_fn=loss_fn) == pytest.approx(plain)


@pytest.mark.slow
@pytest.mark.parametrize("loss_fn", [F.cross_entropy, lambda o, t: F.cross_entropy(o, t)])
def test_dict_rows_are_keywords_and_logits_are_scored(loss_fn):
    model = Wrapped(lambda inner, *, values: {"logits": inner(values)}, nn.PReLU())
    rows = [{"values": x, "labels": int(y)} for x, y in blobs(12)]
    assert result(model, rows, loss_fn=loss_fn) == pytest.approx(result(mlp(nn.PReLU()), blobs(12)))


def ragged():
    torch.manual_seed(0)
    return [(torch.randint(1, 50, (3 + i % 5,)), i % 3) for i in range(14)]


def pad(rows):
    inputs, targets = zip(*rows, strict=True)
    return pad_sequence(inputs, batch_first=True), torch.tensor(targets)


def join(rows):
    inputs, targets = zip(*rows, strict=True)
    offsets = torch.tensor([0, *map(len, inputs[:-1])]).cumsum(0)
    return {"input": torch.cat(inputs), "offsets": offsets, "labels": torch.tensor(targets)}


@pytest.mark.slow
@pytest.mark.parametrize("collate_fn", [pad, join])
def test_a_collate_fn_gives_the_run_of_rows_that_were_padded_before(collate_fn):
    def bag():
        torch.manual_seed(0)
        return nn.EmbeddingBag(50, 3, padding_idx=0).double()

    padded = result(bag(), TensorDataset(*pad(ragged())))
    assert result(bag(), ragged(), collate_fn=collate_fn) == pytest.approx(padded)


def test_ragged_rows_get_advice_and_unmasked_padding_is_refused():
    with pytest.raises(InputError, match="pass a collate_fn"):
        make_accountant(nn.EmbeddingBag(50, 3), ragged())
    with pytest.raises(InputError, match="mask any padding"):
        train(make_accountant(nn.EmbeddingBag(50, 3), ragged(), collate_fn=pad), 1)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("convert", [torch.jit.script, torch.compile])
def test_scripted_and_compiled_models_train(convert):
    assert result(convert(mlp()), blobs(12)) == pytest.approx(result(mlp(), blobs(12)))


@pytest.mark.slow
def test_a_transformers_model_trains_on_rows_of_unequal_length():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=50, intermediate_size=8, num_labels=3, **sizes)
    model = transformers.BertForSequenceClassification(config).double()

    def collate_fn(rows):
        ids, labels = pad(rows)
        fields = {"input_ids": ids, "attention_mask": (ids > 0).long(), "labels": labels}
        return transformers.BatchEncoding(fields)

    def loss_fn(outputs, targets):
        return F.cross_entropy(outputs.logits, targets)

    options = {"collate_fn": collate_fn, "loss_fn": loss_fn, "clip_norm": 1e6}
    accountant = train(make_accountant(model, ragged(), **options), 1)
    assert accountant.gradient_path == "one_pass"
    model.eval()
    wrong = sum(int(model(x[None]).logits.argmax() != y) for x, y in ragged())
    assert accountant.report().train_error == wrong / 14
    accountant.backward(next(accountant.batches(1)))
    inputs, targets = zip(*ragged(), strict=True)
    expected = looped_gradients(model, inputs, torch.tensor(targets), loss_fn).mean(0)
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), expected)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("matmul", ["highest", "high", "medium"])
def test_full_precision_leaves_the_tf32_flags_readable(device, matmul):
    def flags():
        with torch.backends.cudnn.flags(enabled=False):
            pass
        backends = torch.backends
        getters = backends.cuda.matmul.allow_tf32, backends.cudnn.allow_tf32
        return torch.get_float32_matmul_precision(), *getters

    torch.set_float32_matmul_precision(matmul)
    try:
        before = flags()
        with full_precision(torch.device(device)):
            assert flags() == ("highest", False, device == "cpu")
        assert flags() == before == (matmul, matmul != "highest", True)
    finally:
        torch.set_float32_matmul_precision("highest")
