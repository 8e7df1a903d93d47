"""A pretrained text encoder with LoRA and padded batches, certified on SST-2.

pip install transformers peft
python examples/sst2_lora.py FOLDER

The folder holds train.tsv and test.tsv, with a sentence, a tab and a label of 0 or 1 in each line.
"""

import argparse
from pathlib import Path
from typing import Any

import peft
import pytorch_lightning as pl
import torch
import transformers
from torch import Tensor
from torch.utils.data import DataLoader

import itgen


class Sentiment(pl.LightningModule):
    def __init__(self, name: str) -> None:
        super().__init__()
        encoder = transformers.AutoModel.from_pretrained(name).train()
        last_two = list(range(encoder.config.num_hidden_layers))[-2:]
        lora = peft.LoraConfig(r=4, lora_alpha=8, layers_to_transform=last_two)
        self.encoder = peft.get_peft_model(encoder, lora)
        self.head = torch.nn.Linear(encoder.config.hidden_size, 2)

    def forward(self, **tokens: Tensor) -> Tensor:
        states, mask = self.encoder(**tokens).last_hidden_state, tokens["attention_mask"][..., None]
        return self.head((states * mask).sum(1) / mask.sum(1))  # The mean leaves the padding out.

    def training_step(self, batch: dict[str, Tensor]) -> Tensor:
        labels = batch.pop("labels")
        return torch.nn.functional.cross_entropy(self(**batch), labels)

    def test_step(self, batch: dict[str, Tensor]) -> None:
        labels = batch.pop("labels")
        error = (self(**batch).argmax(1) != labels).float().mean()
        self.log("test_error", error, batch_size=len(labels))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        groups = [
            {"params": self.encoder.parameters()},
            {"params": self.head.parameters(), "lr": 0.02},
        ]
        return torch.optim.AdamW(groups, lr=0.002)


def loader(file: Path, tokenizer: Any, *, shuffle: bool) -> DataLoader:
    lines = (line.rpartition("\t") for line in file.read_text(encoding="utf-8").splitlines())
    rows = [{**tokenizer(text, truncation=True), "labels": int(label)} for text, _, label in lines]
    pad = transformers.DataCollatorWithPadding(tokenizer)
    return DataLoader(rows, batch_size=16, shuffle=shuffle, collate_fn=pad)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    arguments = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    train_loader = loader(arguments.folder / "train.tsv", tokenizer, shuffle=True)
    pl.seed_everything(0)
    module = Sentiment(arguments.model)

    # independent_start vouches that the pretrained weights never saw these sentences.
    certify = itgen.lightning.Certify(seed=0, independent_start=True)
    trainer = pl.Trainer(max_epochs=arguments.epochs, callbacks=[certify])
    trainer.fit(module, certify.loader(train_loader))

    trainer.test(module, loader(arguments.folder / "test.tsv", tokenizer, shuffle=False))
    print(certify.report())
