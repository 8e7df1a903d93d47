import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import Subset, TensorDataset

from tests.helpers import Apply, blobs, flat, looped_gradients, make_accountant, mlp, train


def check_against_loop(model, inputs, path, loss_fn=F.cross_entropy, **options):
    model, targets = model.double(), torch.arange(len(inputs)) % 3
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    expected = looped_gradients(model, inputs, targets, loss_fn)
    norms = expected.norm(dim=1)
    clip = norms.median().item() + 1e-3
    data = TensorDataset(inputs, targets)
    accountant = make_accountant(model, data, clip_norm=clip, loss_fn=loss_fn, **options)
    accountant.backward(next(accountant.batches(1)))
    assert accountant.gradient_path.startswith(path), accountant.gradient_path
    gradient = flat(p.grad for p in model.parameters() if p.requires_grad)
    clipped = expected * (clip / (1 + 1e-6) / norms).clamp(max=1)[:, None]
    torch.testing.assert_close(gradient, clipped.mean(0), rtol=1e-9, atol=1e-11)
    accountant.optimizer.step()
    torch.testing.assert_close(
        accountant.optimizer.release.example_norms[:, 0].sort().values, norms.sort().values
    )


@st.composite
def architectures(draw):
    torch.manual_seed(draw(st.integers(0, 99)))
    kind = draw(st.sampled_from(["tokens", "signal", "image"]))
    count, size = draw(st.integers(2, 7)), draw(st.integers(1, 6))
    if kind == "tokens":
        inputs = torch.randint(4, (count, size))
        layers = [nn.Embedding(4, 4, padding_idx=draw(st.sampled_from([None, 1])))]
    else:
        inputs, layers = torch.randn(count, 4, *[size, size + 1][: 1 + (kind == "image")]), []
    for _ in range(draw(st.integers(1, 4))):
        shape, bias = nn.Sequential(*layers)(inputs).shape[1:], draw(st.booleans())
        choice = draw(st.sampled_from(["linear", "conv", "conv", "layer", "group"]))
        width = draw(st.sampled_from([2, 6, 40]))
        groups = draw(st.sampled_from([1, 2])) if shape[0] % 2 == 0 else 1
        if choice == "linear":
            layer = nn.Linear(shape[-1], width, bias=bias)
        elif choice == "layer":
            layer = nn.LayerNorm(shape[-draw(st.integers(1, 2)) :], bias=bias, eps=0.1)
        elif choice == "group":
            layer = nn.GroupNorm(groups, shape[0], eps=0.1)
        else:
            kernel, dilation = draw(st.integers(1, 3)), draw(st.integers(1, 2))
            stride, padding = draw(st.sampled_from([(1, "same"), (1, 2), (2, 2), (3, 3)]))
            mode = draw(st.sampled_from(["zeros", "replicate"]))
            convolution = nn.Conv1d if len(shape) == 2 else nn.Conv2d
            layer = convolution(
                shape[0], width, kernel, stride, padding, dilation, groups, bias, mode
            )
        layer.weight.requires_grad_(draw(st.integers(0, 4)) > 0)
        layers += [layer, draw(st.sampled_from([nn.Tanh(), nn.LeakyReLU(0.3, inplace=True)]))]
    features = nn.Sequential(*layers)(inputs)[0].numel()
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(features, 3)), inputs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=120)
@given(architectures(), st.sampled_from([None, 1, 3]))
@pytest.mark.long
def test_one_pass_equals_a_plain_loop(case, chunk_size):
    check_against_loop(*case, "one_pass", chunk_size=chunk_size)


class Transformer(nn.Module):
    def __init__(self, positions_shape):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(7, 8), nn.Embedding(5, 8)
        self.norm, self.qkv, self.head = nn.LayerNorm(8), nn.Linear(8, 24), nn.Linear(8, 3)
        self.positions_shape = positions_shape

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(5).view(self.positions_shape))
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, dim=-1))
        return self.head(x.mean(1))


@pytest.mark.parametrize("shape", [(5,), (1, 5)])
def test_a_transformer_takes_one_pass_even_when_its_length_is_the_batch_size(shape):
    torch.manual_seed(0)
    check_against_loop(Transformer(shape), torch.randint(7, (5, 5)), "one_pass")


class Attending(nn.Module):
    def __init__(self, need_weights, masks, cross):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.need_weights, self.masks, self.cross = need_weights, masks, cross

    def forward(self, x):
        masks = {"attn_mask": torch.ones(5, 5).triu(1).bool()} if self.masks else {}
        if self.masks == "both":
            masks["key_padding_mask"] = (x[:, :, 0] > 0) & (torch.arange(5) > 0)
        keys = 2 * x if self.cross else x
        mixed, weights = self.attention(x, keys, keys, need_weights=self.need_weights, **masks)
        return mixed.mean(1) * (weights[:, -1, :4] if self.need_weights else 1)


@pytest.mark.slow
@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("masks", "cross"), [("", False), ("causal", False), ("both", False), ("", True)]
)
def test_torchs_attention_takes_one_pass(need_weights, masks, cross):
    torch.manual_seed(0)
    model = Attending(need_weights, masks, cross)
    check_against_loop(model, torch.randn(6, 5, 4), "one_pass")
    assert "forward" not in vars(model.attention)


class Odd(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.a, self.b, self.body = nn.Linear(3, 3), nn.Linear(3, 3), body

    def forward(self, x):
        return self.body(self, x).mean(1)


def reordering(m, x):
    return m.b(m.a(x).flip(0)).flip(0)


def tied():
    model = Odd(lambda m, x: m.b(m.a(x).tanh()))
    model.b.weight = model.a.weight
    return model


def listed_twice():
    layer = nn.Linear(3, 3)
    return nn.Sequential(layer, nn.Tanh(), layer, nn.Flatten(), nn.Linear(9, 3))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRU(3, 3, batch_first=True)

    def forward(self, x):
        return self.cell(x)[0][:, -1]


def encoder():
    block = nn.TransformerEncoderLayer(3, 1, 4, dropout=0, batch_first=True)
    return nn.Sequential(block, nn.Flatten(), nn.Linear(9, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("build", "path"),
    [
        (tied, "one_pass"),
        (listed_twice, "one_pass"),
        (encoder, "one_pass"),
        (Recurrent, "one_pass"),
        (lambda: Odd(lambda m, x: m.a(x)), "one_pass"),
        (lambda: Odd(lambda m, x: m.a(x) @ m.a.weight), "one_pass"),
        (lambda: Odd(lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1)), "one_pass"),
        (lambda: Odd(lambda m, x: F.prelu(m.a(x).mT, m.b.bias)), "one_pass (example by example"),
        (lambda: Odd(reordering), "vmap (not in one pass: a parameter of Linear 'b' gets"),
        (lambda: Odd(lambda m, x: reordering(m, x) if x.sum() < 1e9 else x), "loop"),
    ],
)
def test_unusual_models_take_the_fastest_path_that_is_right(build, path):
    torch.manual_seed(0)
    check_against_loop(build(), torch.randn(3, 3, 3), path)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["whole", "layer", "in place"])
def test_a_compiled_model_takes_one_pass(where):
    model = mlp()
    if where == "layer":
        model[0] = torch.compile(model[0], backend="eager")
    elif where == "in place":
        model.compile(backend="eager")
    else:
        model = torch.compile(model, backend="eager")
    accountant = train(make_accountant(model, blobs(7), clip_norm=1), 1)
    plain = train(make_accountant(mlp(), blobs(7), clip_norm=1), 1)
    assert accountant.gradient_path == "one_pass"
    assert torch.equal(flat(model.parameters()), flat(plain.model.parameters()))


def test_a_branch_that_the_trial_missed_falls_back_in_the_middle_of_a_run():
    torch.manual_seed(0)
    model = Odd(lambda m, x: m.b(m.a(x))).double()
    inputs, targets = torch.randn(6, 3, 3).double(), torch.arange(6) % 3
    accountant = train(make_accountant(model, TensorDataset(inputs, targets), clip_norm=99), 1)
    model.body = reordering
    accountant.backward(next(accountant.batches(1)))
    assert "another order" in accountant.gradient_path
    expected = looped_gradients(model, inputs, targets).mean(0)
    torch.testing.assert_close(flat(p.grad for p in model.parameters()), expected)


@pytest.mark.parametrize(
    "loss_fn",
    [
        nn.CrossEntropyLoss(label_smoothing=0.1),
        lambda outputs, targets: F.cross_entropy(outputs, targets) ** 2,
        lambda outputs, targets: outputs[:, int(targets[0])].exp().mean(),
    ],
)
def test_any_loss_is_taken_example_by_example(loss_fn):
    check_against_loop(mlp(), blobs(7).tensors[0], "one_pass", loss_fn)


@pytest.mark.slow
def test_plain_sums_give_the_same_certificate_without_norms():
    options = {"sampling": "poisson", "batch_size": 20, "folds": 3, "chunk_size": 4}
    full = train(make_accountant(**options), 4).report()
    plain = train(make_accountant(example_norms=False, **options), 4).report()
    assert plain.bounds["folds"].information == pytest.approx(full.bounds["folds"].information)
    assert "per-example norms" in plain.unavailable["incoherence"]


def test_any_map_style_dataset_gives_the_same_run():
    data = blobs()
    pairs = [(x.numpy(), int(y)) for x, y in data]
    reports = [
        train(make_accountant(data=d), 2).report() for d in (data, pairs, Subset(data, range(60)))
    ]
    assert reports[0] == reports[1] == reports[2]


@pytest.mark.slow
@pytest.mark.parametrize("middle", [nn.Identity(), nn.PReLU()])
@pytest.mark.parametrize("extreme", [30.0, -1e6])
def test_swapping_one_example_moves_a_clipped_step_by_at_most_twice_its_share(middle, extreme):
    lr, clip, n = 0.3, 0.5, 12
    steps = []
    for swapped in (False, True):
        data = blobs(n, dtype=torch.float32)
        if swapped:
            data.tensors[0][7], data.tensors[1][7] = extreme, (data.tensors[1][7] + 1) % 3
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 6), type(middle)(), nn.Linear(6, 3))
        with torch.autocast("cpu", torch.bfloat16):
            train(make_accountant(model, data, {"lr": lr}, clip_norm=clip), 1)
        steps.append(flat(model.parameters()))
    assert 0.2 < (steps[0] - steps[1]).norm() / (lr * clip / n) <= 2


@pytest.mark.slow
def test_clipping_is_exact_under_autocast():
    for seed in range(20):
        data = blobs(seed=seed, dtype=torch.float32)
        accountant = make_accountant(
            mlp(dtype=torch.float32), data, sampling="uniform", batch_size=1, clip_norm=0.01
        )
        with torch.autocast("cpu", torch.bfloat16):
            accountant.backward(next(accountant.batches(1)))
        norm = flat(p.grad for p in accountant.model.parameters()).double().norm()
        assert 0.01 * (1 - 1e-5) < norm <= 0.01


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs a newer torch")
@pytest.mark.parametrize("operation", ["matmul", "conv", "rnn"])
def test_reduced_precision_is_off_for_the_gradient_and_back_on_after_it(operation):
    backend, seen = getattr(torch.backends.mkldnn, operation), set()
    model = mlp(dtype=torch.float32)
    model.register_forward_hook(lambda *_: seen.add(backend.fp32_precision))
    backend.fp32_precision = "bf16"
    try:
        train(make_accountant(model, blobs(dtype=torch.float32), clip_norm=1), 1)
        assert (seen, backend.fp32_precision) == ({"ieee"}, "bf16")
    finally:
        backend.fp32_precision = "none"


@pytest.mark.slow
@pytest.mark.parametrize("path", ["one_pass (example by example", "vmap"])
def test_empty_batches_and_dropout_work_on_the_general_paths(path):
    torch.manual_seed(0)
    flip = Apply(lambda x: x.flip(0) if path == "vmap" else x)
    model = nn.Sequential(nn.Conv2d(1, 3, 2), flip, nn.PReLU(), flip, nn.Dropout(0.5), nn.Flatten())
    data = TensorDataset(torch.randn(9, 1, 2, 2), torch.arange(9) % 3)
    accountant = make_accountant(model, data, sampling="poisson", batch_size=1, clip_norm=1)
    empty = 0
    for batch in accountant.batches(12):
        before = flat(model.parameters())
        accountant.backward(batch)
        accountant.optimizer.step()
        assert (flat(model.parameters()) != before).all()
        empty += not len(batch)
    assert empty
    assert accountant.gradient_path.startswith(path)
    assert accountant.report().steps == 12


def test_channels_last_weights_are_handled():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    check_against_loop(
        model.to(memory_format=torch.channels_last), torch.randn(4, 2, 3, 3), "one_pass"
    )
