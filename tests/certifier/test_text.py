"""A transformer with LoRA on ragged text, in padded dict batches."""

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from itgen import InputError
from tests.certifier.problems import make

peft, transformers = pytest.importorskip("peft"), pytest.importorskip("transformers")
pytestmark = pytest.mark.slow


def tiny_bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(
        vocab_size=40, intermediate_size=8, initializer_range=0.5, **sizes
    )
    model = transformers.BertForSequenceClassification(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS"))


def sentences():
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(4, 12, (96,), generator=generator).tolist()
    words = [torch.randint(1, 40, (length,), generator=generator) for length in lengths]
    return [{"input_ids": ids, "labels": int(ids[0] < 20)} for ids in words]


def pad(rows):
    ids = pad_sequence([row["input_ids"] for row in rows], batch_first=True)
    labels = torch.tensor([row["labels"] for row in rows])
    return transformers.BatchEncoding(
        {"input_ids": ids, "attention_mask": ids > 0, "labels": labels}
    )


def errors(model, batch):
    return model(**batch).logits.argmax(1) != batch["labels"]


@pytest.mark.parametrize("losses", [None, errors])
def test_the_certified_error_is_that_of_each_sentence_alone(losses):
    rows = sentences()
    loader = DataLoader(rows, 8, collate_fn=pad)
    model, _, certifier = make(tiny_bert(), loader=loader, steps=3, losses=losses)
    for batch in certifier.batches():
        model(**batch).loss.backward()
        certifier.step()
    report, predictor = certifier.report(), certifier.predictor()
    alone = torch.cat([errors(predictor, pad([row])) for row in rows])
    assert report.train_error == alone.double().mean() < report.bounds["certificate"].risk
    assert not report.warnings


@pytest.mark.parametrize("losses", [None, errors])
def test_padding_that_is_not_masked_is_refused(losses):
    def unmasked(rows):
        return {key: value for key, value in pad(rows).items() if key != "attention_mask"}

    with pytest.raises(InputError, match="mask any padding"):
        make(tiny_bert(), loader=DataLoader(sentences(), 8, collate_fn=unmasked), losses=losses)
