"""Each rule of the one-pass path gives what a plain loop gives, in every form that is read."""

import copy
import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from itgen.core.examples import Examples
from itgen.core.training_loss import ExampleLoss
from itgen.sgld.gradients.agreement import group_norms
from itgen.sgld.gradients.layers import Dense, Lookups, Outer, Summed, UnsupportedError
from itgen.sgld.gradients.one_pass import OnePass
from tests.helpers import looped_gradients

WIDTH = 4


def sample_of(model, inputs):
    data = TensorDataset(inputs, torch.arange(len(inputs)) % 3)
    return Examples(data).read(np.arange(len(inputs)), next(model.parameters()))


def prepared(model, inputs, any_layer=True):
    trained = [p for p in model.parameters() if p.requires_grad]
    path = OnePass(model, trained, ExampleLoss(F.cross_entropy))
    path.prepare(sample_of(model, inputs), any_layer=any_layer)
    return path


def check(model, inputs, path=None, tolerance=1e-8):
    """Compares norms, clipped sums of two folds and products with noise; returns the forms."""
    model.double()
    inputs = inputs.double() if inputs.is_floating_point() else inputs
    path, count = path or prepared(model, inputs), len(inputs)
    gradients = path(sample_of(model, inputs))[1]
    trained = [p for p in model.parameters() if p.requires_grad]
    assert {type(p) for p in trained} == {nn.Parameter}
    expected = looped_gradients(model, inputs, torch.arange(count) % 3)
    factors = (expected.norm(dim=1).median() / expected.norm(dim=1)).nan_to_num().clamp(max=1)
    runs = [count // 2, count - count // 2]
    close = functools.partial(torch.testing.assert_close, rtol=tolerance, atol=100 * tolerance)
    for p, rows in zip(trained, expected.split([p.numel() for p in trained], 1), strict=True):
        gradient, noise = gradients.get(p, Dense(0 * rows)), torch.randn_like(p)
        close(gradient.norms(), rows.norm(dim=1))
        close(gradient.projections(noise), rows @ noise.ravel())
        close(gradient.written_out(slice(None), p), rows)
        folds = (rows * factors[:, None]).split(runs)
        for add, fold in zip(gradient.adders(factors, runs), folds, strict=True):
            add(total := torch.zeros_like(p))
            close(total.ravel(), fold.sum(0))
    return path.name, gradients


class Layer(nn.Module):
    """`body(self, x)`, with these modules, and with a random parameter for each shape."""

    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if type(part) is tuple else part)

    def forward(self, x):
        return self.body(self, x)


def classifier(*layers):
    return nn.Sequential(*layers, Layer(lambda m, x: m.head(x.mean(1)), head=nn.Linear(WIDTH, 3)))


def square():
    return nn.Linear(WIDTH, WIDTH)


def positions(shape):
    def body(m, x):
        return x + shape(lambda ids: m.table(ids), torch.arange(x.shape[1]))

    return Layer(body, table=nn.Embedding(9, WIDTH, padding_idx=1))


def add_in_place(m, x):
    x = x * 1
    x += m.shift
    return x.mul_(m.scale)


def on_channels(layer):
    return Layer(lambda m, x: m.inner(x.mT).mT, inner=layer)


def hugging_face_conv():
    return pytest.importorskip("transformers.pytorch_utils").Conv1D(WIDTH, WIDTH)


def attention(first, **options):
    def body(m, x):
        x = x if first else x.transpose(0, 1)
        keys = x[..., :3] if options else x
        mixed = m.attention(x, keys, keys)[0]
        return mixed if first else mixed.transpose(0, 1)

    return Layer(body, attention=nn.MultiheadAttention(WIDTH, 2, batch_first=first, **options))


# Each takes and gives (examples, positions, WIDTH), for up to four positions.
WITH_RULES = {
    "rms": lambda: nn.RMSNorm(WIDTH),
    "own rms": lambda: Layer(
        lambda m, x: (1 + m.w) * x * x.square().mean(2, keepdim=True).rsqrt(), w=(WIDTH,)
    ),
    "scalar": lambda: Layer(lambda m, x: x / m.t.exp() - m.t, t=()),
    "in place": lambda: Layer(add_in_place, shift=(1, 1, WIDTH), scale=(WIDTH,)),
    "frozen statistics": lambda: on_channels(nn.BatchNorm1d(WIDTH).eval()),
    "volume": lambda: Layer(
        lambda m, x: m.conv(x[:, None, None])[:, 0, 0], conv=nn.Conv3d(1, 1, 3, padding=1)
    ),
    "each position an image": lambda: Layer(
        lambda m, x: m.conv(x.reshape(-1, 1, WIDTH)).view(x.shape), conv=nn.Conv1d(1, 1, 3, 1, 1)
    ),
    "Conv1D": hugging_face_conv,
    "positions": lambda: positions(lambda table, ids: table(ids)),
    "a row of positions": lambda: positions(lambda table, ids: table(ids[None])),
    "positions, reshaped": lambda: positions(lambda table, ids: 2 * table(ids).unsqueeze(0)),
    "sliced positions": lambda: Layer(lambda m, x: x + m.p[:, : x.shape[1]], p=(1, 9, WIDTH)),
    "computed positions": lambda: Layer(
        lambda m, x: m.a(x) + m.a(torch.eye(9, WIDTH).to(x)).sin()[: x.shape[1]], a=square()
    ),
    "class token": lambda: Layer(
        lambda m, x: torch.cat([m.c.expand(len(x), -1, -1), x], 1).cumsum(1)[:, 1:], c=(1, 1, WIDTH)
    ),
    "repeated token": lambda: Layer(lambda m, x: m.c.repeat(len(x), 1, 1).mul_(2) * x, c=(WIDTH,)),
    "reused": lambda: Layer(lambda m, x: m.a(m.a(input=x).tanh()), a=square()),
    "transposed": lambda: Layer(lambda m, x: m.a(x).tanh() @ m.a.weight.t().T, a=square()),
    "mixed uses": lambda: Layer(lambda m, x: m.a(x) * m.a.weight[0] + m.a.bias, a=square()),
    "positions first": lambda: Layer(
        lambda m, x: m.norm(m.a(x.transpose(0, 1))).transpose(0, 1),
        a=square(),
        norm=nn.LayerNorm(WIDTH),
    ),
    "flattened": lambda: Layer(
        lambda m, x: (m.a(x.flatten(0, 1)) * m.w).view(x.shape), a=square(), w=(WIDTH,)
    ),
    "weight norm": lambda: parametrizations.weight_norm(square()),
    "checkpointed": lambda: Layer(
        lambda m, x: checkpoint(lambda x: m.a(x) * m.w.exp(), x, use_reentrant=False),
        a=square(),
        w=(WIDTH,),
    ),
    "attention, positions first": lambda: attention(False),
    "attention to other keys": lambda: attention(True, kdim=3, vdim=3),
}


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return x * w**3

    @staticmethod
    def backward(ctx, grad):
        x, w = ctx.saved_tensors
        return grad * w**3, (3 * grad * x * w**2).sum_to_size(w.shape)


class OwnGRU(nn.GRU):
    def forward(self, x):
        return super().forward(x)[0]


WITHOUT_RULES = {
    "PReLU": lambda: nn.PReLU(),
    "einsum": lambda: Layer(lambda m, x: torch.einsum("btd,de->bte", x, m.w), w=(WIDTH, WIDTH)),
    "bilinear": lambda: Layer(lambda m, x: m.a(x, x.sin()), a=nn.Bilinear(WIDTH, WIDTH, WIDTH)),
    "transposed convolution": lambda: on_channels(nn.ConvTranspose1d(WIDTH, WIDTH, 3, padding=1)),
    "extra keys": lambda: attention(True, add_bias_kv=True, kdim=3, vdim=3),
    "custom function": lambda: Layer(lambda m, x: Cube.apply(x, m.w), w=(WIDTH,)),
    "subclassed GRU": lambda: OwnGRU(WIDTH, WIDTH, batch_first=True),
    "scripted": lambda: torch.jit.script(square()),
    "reordering": lambda: Layer(lambda m, x: m.a(x.flip(0)).flip(0), a=square()),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("kind", WITH_RULES | WITHOUT_RULES)
def test_each_kind_of_layer_costs_only_its_own_parameters(kind):
    torch.manual_seed(0)
    # As many examples as positions and as features, so that no size tells the axes apart.
    first, inputs = nn.Linear(WIDTH, 100), torch.randn(4, 4, WIDTH)
    wide = nn.Sequential(first, nn.Linear(100, 100), nn.Linear(100, WIDTH))
    name, gradients = check(classifier(wide, (WITH_RULES | WITHOUT_RULES)[kind]()), inputs)
    assert isinstance(gradients[wide[1].weight], Outer)
    assert name == "one_pass" if kind in WITH_RULES else "example by example in" in name


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([*WITH_RULES, "PReLU", "custom function"]), min_size=1, max_size=3),
    st.tuples(st.integers(2, 5), st.integers(1, 4)),
    st.randoms(use_true_random=False),
)
def test_any_stack_of_layers_equals_a_plain_loop_on_batches_of_another_shape(kinds, shape, random):
    torch.manual_seed(random.randrange(99))
    layers = [(WITH_RULES | WITHOUT_RULES)[kind]() for kind in kinds]
    model = classifier(*layers, layers[0]).double()
    for parameter in list(model.parameters())[:-1]:
        parameter.requires_grad_(random.random() < 0.8)
    path = prepared(model, torch.randn(3, 3, WIDTH).double())
    check(model, torch.randn(*shape, WIDTH), path)


@settings(max_examples=8)
@given(st.integers(0, 99), st.sampled_from([0.0, 0.1, 0.3]))
def test_positions_without_a_gradient_are_left_out(seed, share):
    torch.manual_seed(seed)
    inputs = torch.randn(4, 16, 80)
    inputs[:, :, 0] = torch.rand(4, 16) < share
    inputs[0, 2:, 0] = 0
    model = Layer(lambda m, x: (m.a(x).tanh() * x[:, :, :1]).sum(1), a=nn.Linear(80, 80))
    most = int(inputs[:, :, 0].sum(1).max())
    gradient = check(model, inputs)[1][model.a.weight]
    assert gradient.inputs.shape[1] == (max(1, most) if most <= 8 else 16)


def test_layers_that_read_one_input_keep_their_own_norms():
    torch.manual_seed(0)
    model = Layer(
        lambda m, x: (m.a(x) * m.b(x) + m.c(x.sin())).mean(1),
        **{name: nn.Linear(20, 20, bias=False) for name in "abc"},
    )
    gradients = check(model, torch.randn(3, 2, 20))[1]
    together = group_norms([[p] for p in gradients], torch.zeros(3), gradients)
    torch.testing.assert_close(together.T, torch.stack([g.norms() for g in gradients.values()]))


def tied_table(words, width, padding=None, functional=False):
    def body(m, ids):
        hidden = (m.table(ids) + m.table(ids.flip(1))).tanh()
        return (hidden @ m.table.weight.T if functional else m.head(hidden)).mean(1)

    model = Layer(body, table=nn.Embedding(words, width, padding), head=nn.Linear(width, words))
    model.head.weight = model.table.weight
    return model


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from([(4, 3), (40, 30)]),
    st.tuples(st.integers(2, 5), st.integers(1, 5)),
    st.sampled_from([None, 1]),
    st.booleans(),
    st.integers(0, 99),
)
def test_a_tied_table_has_the_cross_terms_in_its_norm(sizes, shape, padding, functional, seed):
    torch.manual_seed(seed)
    model = tied_table(*sizes, padding, functional)
    gradient = check(model, torch.randint(4, shape))[1][model.table.weight]
    assert sizes == (4, 3) or isinstance(gradient, Summed)


@given(st.integers(0, 99), st.sampled_from([0, 1e-6, 1e-4, 1e-2]))
@settings(max_examples=20)
def test_uses_that_cancel_in_float32_never_have_their_norm_understated(seed, left):
    torch.manual_seed(seed)
    ids, rows = torch.randint(50, (20, 3)), 1000 * torch.randn(20, 3, 40)
    against = -rows * (1 + left * torch.randn_like(rows))
    product = Outer(against, F.one_hot(ids, 50).float())
    twice = Outer(torch.cat([against, rows], 1), product.grads.repeat(1, 2, 1))
    exact = Outer(twice.inputs.double(), twice.grads.double()).written_out(slice(None), None)
    for gradient in (Summed(product, Lookups(ids, rows)), twice):
        assert (gradient.norms() >= exact.norm(dim=1)).all()


@pytest.mark.slow
@settings(max_examples=20)
@given(
    st.sampled_from(["tanh", "relu", "GRU", "LSTM", "projected"]),
    st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 2),
            **dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans()),
        }
    ),
    st.sampled_from(["plain", "packed", "learned start"]),
)
def test_recurrent_layers_equal_a_plain_loop(kind, options, style):
    torch.manual_seed(0)
    build = {
        "GRU": nn.GRU,
        "LSTM": nn.LSTM,
        "projected": functools.partial(nn.LSTM, proj_size=2),
    }.get(kind, functools.partial(nn.RNN, nonlinearity=kind))
    layer, first = build(WIDTH, 3, **options), options["batch_first"]

    def body(m, x):
        start, lengths = None, 1 + (x[:, 1:, 0] > 0).sum(1)
        if style == "learned start" and kind in ("tanh", "GRU"):
            start = m.start.expand(layer.num_layers * (1 + layer.bidirectional), len(x), -1)
        x = x if first else x.transpose(0, 1)
        if style == "packed":
            x = rnn.pack_padded_sequence(x, lengths, first, enforce_sorted=False)
        outputs, state = m.layer(x, start)
        outputs = rnn.pad_packed_sequence(outputs, first)[0] if style == "packed" else outputs
        states = torch.cat(state if isinstance(state, tuple) else [state], 2).sum(0)
        return torch.cat([outputs.sum(int(first)), states], 1)

    model = Layer(body, layer=layer, start=(1, 1, 3))
    assert check(model, torch.randn(4, 3, WIDTH))[0] == "one_pass"


@pytest.mark.parametrize("kind", [nn.RNNCell, nn.GRUCell, nn.LSTMCell])
def test_recurrent_cells_equal_a_plain_loop(kind):
    def body(m, x, state=None):
        for step in x.unbind(1):
            state = m.cell(step, state)
        return state if torch.is_tensor(state) else state[0] * state[1]

    torch.manual_seed(0)
    assert check(Layer(body, cell=kind(WIDTH, 3)), torch.randn(3, 3, WIDTH))[0] == "one_pass"


def test_a_layer_without_a_rule_is_differentiated_at_its_own_random_draws():
    torch.manual_seed(0)
    model = classifier(Layer(lambda m, x: F.dropout(Cube.apply(x, m.w)), w=(WIDTH,)))
    inputs, kept = torch.randn(5, 1, WIDTH), []
    path = prepared(model, inputs)
    model[0].register_forward_hook(lambda *call: kept.append(call[2][:, 0] != 0))
    gradients = path(sample_of(model, inputs))[1]
    assert torch.equal(gradients[model[0].w].grads != 0, kept[0])
    assert len(kept[0].unique(dim=0)) > 1


def test_a_layer_without_a_rule_is_refused_where_plain_sums_would_do():
    with pytest.raises(UnsupportedError, match="no rule for PReLU '0'"):
        prepared(classifier(nn.PReLU()), torch.randn(3, 2, WIDTH), any_layer=False)


def test_a_layer_that_gets_a_list_over_the_examples_is_not_run_for_each_alone():
    class Cut(nn.PReLU):
        def forward(self, x, lengths):
            rows = [row[:length].mean(0) for row, length in zip(x, lengths, strict=False)]
            return Cube.apply(torch.stack(rows), self.weight)

    # Each example would get the first one's length, and no trial on equal lengths could tell.
    model = Layer(lambda m, x: m.cut(m.a(x), [2] * len(x)), a=square(), cut=Cut())
    with pytest.raises(UnsupportedError, match="Cut 'cut'"):
        prepared(model, torch.randn(3, 2, WIDTH))


def differentiated_twice(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.a(x).tanh().sum(), x, create_graph=True)[0]


def scaled_in_place(m, x):
    (scale := x.new_ones(1, WIDTH)).mul_(m.a.bias)
    return m.a(x) * scale


def overwritten(m, x):
    result = m.a(x := x * 1)
    return result + x.detach().zero_()


@pytest.mark.parametrize(
    ("later", "reason"),
    [
        (lambda m, x: Cube.apply(m.a(x), m.a.bias), "custom autograd function"),
        (lambda m, x: Cube.apply(m.a(x), m.a.bias.exp()), "custom autograd function"),
        (scaled_in_place, "is used in"),
        (lambda m, x: m.a(x.transpose(0, 1)).transpose(0, 1), "another order"),
        (lambda m, x: m.a(m.a(x)) * m.a.bias, None),
        (lambda m, x: m.a(x.flip(0)).flip(0), "another order"),
        (lambda m, x: (x.transpose(0, 1) * m.a.bias).transpose(0, 1), "another order"),
        (lambda m, x: m.a(x.transpose(0, 1).flatten(0, 1)).view(x.shape).transpose(0, 1), "."),
        (lambda m, x: F.prelu(x, m.a.bias[:1]), "did not reach"),
        (differentiated_twice, "is used in"),
        (overwritten, "overwritten"),
    ],
)
def test_a_branch_that_the_survey_missed_is_followed_rightly_or_refused(later, reason):
    torch.manual_seed(0)
    model = classifier(Layer(lambda m, x: m.a(x), a=square())).double()
    inputs = torch.randn(4, 4, WIDTH).double()
    path = prepared(model, inputs)
    model[0].body = later
    if reason is None:
        check(model, inputs, path)
    else:
        with pytest.raises(UnsupportedError, match=reason):
            path(sample_of(model, inputs))
    assert {type(p) for p in copy.deepcopy(model).parameters()} == {nn.Parameter}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GPT2", "GPT2 with a tied head", "Llama", "Bert", "LoRA"])
def test_hugging_face_models_take_one_pass(kind):
    library = pytest.importorskip("transformers")
    torch.manual_seed(0)
    family = {"LoRA": "Bert"}.get(kind, kind.split()[0])
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = getattr(library, f"{family}Config")(
        vocab_size=20, intermediate_size=8, num_labels=3, pad_token_id=0, **sizes
    )
    inner = getattr(
        library, family + ("LMHeadModel" if "tied" in kind else "ForSequenceClassification")
    )(config)
    if kind == "LoRA":
        peft = pytest.importorskip("peft")
        lora = peft.LoraConfig(task_type="SEQ_CLS", r=2, init_lora_weights=False)
        inner = peft.get_peft_model(inner, lora)

    def body(m, ids):
        logits = m.inner(input_ids=ids, attention_mask=ids > 0).logits
        return logits[:, 1] if "tied" in kind else logits

    ids = torch.randint(1, 20, (4, 4)) * (torch.arange(4) < torch.tensor([4, 2, 3, 4])[:, None])
    # Llama normalizes in float32, whatever its weights are.
    assert check(Layer(body, inner=inner).eval(), ids, tolerance=1e-6)[0] == "one_pass"
