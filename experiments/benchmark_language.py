"""The measurements of a clipped step on language models, against plain SGD and Opacus."""

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from benchmark_timing import Measurement, Row, clock
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import itgen

# A step on the rows with these indices.
Contender = Callable[[np.ndarray], object]

WORDS, LENGTH, ROWS, LR = 8000, 32, 8192, 0.01
SIZES = {"hidden_size": 256, "num_hidden_layers": 2, "num_attention_heads": 4}
BATCHES = {"gpt2": 64, "llama": 64, "bert": 64, "minilm-lora": 16}
TURNS = 9
OPACUS_MODES = ("ghost", "hooks", "functorch", "ew")


class Classifier(nn.Module):
    """Opacus cannot follow positions that the batch shares, so it gets them for each row."""

    def __init__(self, inner: nn.Module, *, own_positions: bool) -> None:
        super().__init__()
        self.inner, self.own_positions = inner, own_positions

    def forward(self, ids: Tensor) -> Tensor:
        positions = torch.arange(LENGTH, device=ids.device).repeat(len(ids), 1)
        more = {"position_ids": positions} if self.own_positions else {}
        return self.inner(input_ids=ids, attention_mask=(ids > 0).long(), **more).logits


def network(kind: str, device: str, *, own_positions: bool = False) -> nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    build = transformers.AutoModelForSequenceClassification
    if kind == "minilm-lora":
        import peft

        pretrained = build.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
        inner = peft.get_peft_model(pretrained, peft.LoraConfig(task_type="SEQ_CLS", r=8))
    else:
        own = {
            "gpt2": {"use_cache": False},
            "llama": {"use_cache": False, "intermediate_size": 688},
            "bert": {"intermediate_size": 1024},
        }[kind]
        words = {"vocab_size": WORDS, "pad_token_id": 0, "max_position_embeddings": 128}
        inner = build.from_config(transformers.AutoConfig.for_model(kind, **words, **SIZES, **own))
    return Classifier(inner, own_positions=own_positions).to(device).train()


def texts(device: str) -> TensorDataset:
    """Random tokens, padded from between half of the length and all of it."""
    torch.manual_seed(0)
    lengths = torch.randint(LENGTH // 2, LENGTH + 1, (ROWS, 1))
    ids = torch.randint(1, WORDS, (ROWS, LENGTH)) * (torch.arange(LENGTH) < lengths)
    return TensorDataset(ids.to(device), torch.randint(2, (ROWS,), device=device))


def trained(model: nn.Module) -> list[Tensor]:
    return [p for p in model.parameters() if p.requires_grad]


def loop(model: nn.Module, optimizer: Any, loss_fn: Any, data: TensorDataset) -> Contender:
    def step(rows: np.ndarray) -> None:
        ids, targets = data[torch.tensor(rows)]
        optimizer.zero_grad()
        loss_fn(model(ids), targets).backward()
        optimizer.step()

    return step


def plain_sgd(kind: str, data: TensorDataset, device: str) -> Contender:
    model = network(kind, device)
    return loop(model, torch.optim.SGD(trained(model), lr=LR), F.cross_entropy, data)


def opacus(kind: str, mode: str, data: TensorDataset, device: str) -> Contender:
    from opacus import PrivacyEngine

    model = network(kind, device, own_positions=True)
    parts = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(trained(model), lr=LR),
        criterion=nn.CrossEntropyLoss(),
        data_loader=DataLoader(data, batch_size=BATCHES[kind]),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    return loop(parts[0], parts[1], parts[2] if mode == "ghost" else F.cross_entropy, data)


def accountant(kind: str, data: TensorDataset, device: str) -> itgen.Accountant:
    """With the defaults, and so with the default number of folds."""
    model = network(kind, device)
    optimizer = itgen.SGLD(trained(model), lr=LR, noise_std=1e-4, seed=0, independent_start=True)
    options = {"sampling": "poisson", "batch_size": BATCHES[kind], "clip_norm": 1.0}
    return itgen.Accountant(model, optimizer, data, loss_fn=F.cross_entropy, **options)


def seconds(device: str, step: Callable[..., object], *args: Any) -> float:
    start = clock(device)
    step(*args)
    return clock(device) - start


def fastest_modes(kind: str, data: TensorDataset, device: str) -> dict[str, Contender]:
    """Those of Opacus that run the model, unless their first step is far behind another's."""
    found = {}
    for mode in OPACUS_MODES:
        try:
            step = opacus(kind, mode, data, device)
            found[mode] = (seconds(device, step, np.arange(BATCHES[kind])), step)
        except Exception as error:  # Each mode refuses in a way of its own.
            print(f"{kind}: Opacus {mode} does not run: {str(error)[:80]!r}")
    best = min((time for time, _ in found.values()), default=0)
    return {mode: step for mode, (time, step) in found.items() if time < 1.5 * best}


def language(kind: str, device: str) -> Iterator[Row]:
    """All take turns on the same batches, and a figure is the median of the turns' ratios."""
    warnings.filterwarnings("ignore", "Secure RNG|Full backward hook")
    data = texts(device)
    ours, plain = accountant(kind, data, device), plain_sgd(kind, data, device)
    modes = fastest_modes(kind, data, device)

    def clipped(batch: Any) -> None:
        ours.backward(batch)
        ours.optimizer.step()

    turns = []
    for number, batch in enumerate(islice(ours.batches(steps=10_000), 1 + TURNS)):
        others = {"plain": plain} | (modes if number % 2 else {})  # Opacus takes long.
        turn = {"itgen": seconds(device, clipped, batch)}
        turns.append(turn | {k: seconds(device, step, batch.indices) for k, step in others.items()})
    assert ours.gradient_path == "one_pass", ours.gradient_path
    assert "folds" in ours.bounds(evaluate=False)

    def ratio(above: str, below: str) -> float:
        return median(turn[above] / turn[below] for turn in turns[1:] if above in turn)

    label = f"{kind}, batch {BATCHES[kind]}"
    yield f"{label}: plain SGD, in seconds", median(turn["plain"] for turn in turns), "≤", None
    yield f"{label}: clipped step / plain SGD", ratio("itgen", "plain"), "≤", 1.4
    if modes:
        mode = min(modes, key=lambda name: ratio(name, "itgen"))
        text = f"{label}: Opacus {mode}, its fastest mode"
        yield f"{text} / plain SGD", ratio(mode, "plain"), "≤", None
        yield f"{text} / clipped step", ratio(mode, "itgen"), "≥", 1.4


MEASUREMENTS: dict[str, Measurement] = {
    f"language/{kind}": partial(language, kind) for kind in BATCHES
}
