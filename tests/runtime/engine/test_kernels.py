"""Each kernel against torch, on seeded random shapes with ragged edges. `FROSTFOLD_KERNEL_SEEDS` asks for more."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

from frostfold.runtime.engine.kernels.transposition import Transposition
from frostfold.runtime.engine.lowering import convolutions
from frostfold.runtime.engine.native.machine import this_machine
from tests.runtime.engine.harness import OnEngine
from tests.support import Model, batch_norm, randn, trained


def size(chance, most=70):
    return chance.choice([1, 2, chance.randint(3, most), chance.randint(3, most), most // 16 * 16 or most])


def shuffled(chance, tensor):
    """The same values, with the dimensions in another order in memory."""
    order = chance.sample(range(tensor.dim()), tensor.dim())
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(tensor.dim())])


def agrees(chance, model, *inputs, kernel, tolerance=None, **options):
    engine = OnEngine(model, *inputs, guarded=chance.guarded, **options)
    assert engine.kernels[kernel], engine.engine.reasons
    engine.check(*inputs, tolerance=tolerance)
    return engine


def some_float(chance):
    return chance.choice([torch.float32, torch.bfloat16, torch.float16][: 3 if this_machine().converts_fp16 else 2])


def test_linear(chance):
    inputs, outputs = chance.choice([size(chance), chance.randint(257, 700)]), size(chance, 200)
    layer = nn.Linear(inputs, outputs, bias=chance.random() < 0.7).to(some_float(chance)).float()
    x = randn(size(chance, 5), size(chance, 150), inputs)
    model = Model(lambda m, x, y: F.gelu(m.layer(x)) * y + 1, layer=layer)
    engine = agrees(chance, model, shuffled(chance, x), randn(x.shape[1], outputs), kernel="product")
    assert not engine.left


def test_linear_with_dynamic_rows(chance):
    layer = nn.Linear(size(chance, 400), 8 + size(chance, 400))  # a lone output could cancel to nearly nothing
    x, dynamic = randn(2, 3, layer.in_features), [{0: Dim("batch"), 1: Dim("length")}]
    engine = agrees(chance, Model(lambda m, x: m.layer(x).relu(), layer=layer), x, dynamic=dynamic, kernel="product")
    for sizes in ((1, 1), (1, 7), (3, 100), (size(chance), size(chance, 9))):
        engine.check(randn(*sizes, layer.in_features))


def test_products_of_activations(chance):
    rows, depth, columns = size(chance), size(chance, 300), size(chance, 100)
    left, right = randn(2, chance.choice([1, 3]), rows, depth), shuffled(chance, randn(3, depth, columns))
    dynamic = chance.choice([None, [None, {2: Dim.AUTO}]])
    agrees(chance, Model(lambda m, a, b: a @ b), left, right, kernel="product", dynamic=dynamic)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_convolution(chance, dims):
    groups = chance.choice([1, 1, 2, 3])
    kernel, stride, dilation, padding = ([chance.randint(low, 3) for _ in range(dims)] for low in (1, 1, 1, 0))
    channels = groups * size(chance, 90 // dims), groups * (3 + size(chance, 40))
    if chance.random() < 0.2:
        stride, padding = 1, "same"
    layer = getattr(nn, f"Conv{dims}d")(*channels, kernel, stride, padding, dilation, groups)
    x = randn(size(chance, 3), channels[0], *(6 + size(chance, 40 // dims**2) for _ in range(dims)))
    model = Model(lambda m, x: m.layer(x).relu(), layer=layer.to(some_float(chance)).float())
    assert sum(OnEngine(model, x).kernels[name] for name in ("product", "winograd")) == 1
    OnEngine(model, x, guarded=chance.guarded).check(x)


@pytest.mark.parametrize("dims", [1, 2])
def test_depthwise_convolution(chance, dims):
    channels, kernel = 1 + size(chance), [chance.choice([1, 3, 3, 5, 7, 12]) for _ in range(dims)]
    stride, dilation, padding = chance.randint(1, 3), chance.randint(1, 2), chance.randint(0, 3)
    layer = getattr(nn, f"Conv{dims}d")(channels, channels, kernel, stride, padding, dilation, channels)
    x = randn(size(chance, 3), channels, *(extent * dilation + size(chance, 20) for extent in kernel))
    agrees(chance, Model(lambda m, x: F.relu6(m.layer(x)), layer=layer), x, kernel="depthwise")


@pytest.mark.parametrize("side", [2, 4])
def test_winograd(chance, side, monkeypatch):
    monkeypatch.setattr(convolutions, "_winograd_side", lambda *_: side)
    layer = nn.Conv2d(size(chance), size(chance, 90), 3, padding=chance.choice([0, 1, 1, 2]))
    x = randn(size(chance, 3), layer.in_channels, 3 + size(chance, 40), 3 + size(chance, 40))
    dynamic = chance.choice([None, [{2: Dim.AUTO, 3: Dim.AUTO}]])
    engine = agrees(chance, Model(lambda m, x: m.layer(x).relu(), layer=layer), x, kernel="winograd", dynamic=dynamic)
    engine.check(randn(*x.shape[:2], 9, 14) if dynamic else x * 1e-9)

    for outlier in (math.nan, math.inf, 1e9, 3e38):
        spoilt = x.clone()
        spoilt[0, 0, chance.randrange(x.shape[2]), chance.randrange(x.shape[3])] = outlier
        expected = layer(spoilt).relu().detach()
        torch.testing.assert_close(engine.natively(spoilt)[0], expected, rtol=1e-3, atol=1e-4, equal_nan=True)


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_transposed_convolution(chance, dims):
    groups, stride = chance.choice([1, 1, 2]), [chance.randint(1, 3 if dims < 3 else 2) for _ in range(dims)]
    kernel = [step + chance.randint(0, 2) for step in stride]
    padding, extra = [chance.randint(0, 1) for _ in stride], [chance.randrange(step) for step in stride]
    channels = groups * size(chance, 20), groups * (3 + size(chance, 20))
    layer = getattr(nn, f"ConvTranspose{dims}d")(*channels, kernel, stride, padding, extra, groups)
    x = randn(size(chance, 3), channels[0], *(2 + size(chance, 12 // dims) for _ in range(dims)))
    agrees(chance, Model(lambda m, x: m.layer(x), layer=layer), x, kernel="product")


def test_a_window_far_larger_than_its_image_is_not_padded_to(chance):
    x = randn(2, size(chance), 7, 5)
    engine = agrees(chance, Model(lambda m, x: F.avg_pool2d(x, 1280, ceil_mode=True)), x, kernel="reduction")
    assert engine.kernels == {"reduction": 1}


@pytest.mark.parametrize(("channels", "extent", "span"), [(256, 7, 4), (64, 56, 6)])
def test_winograd_takes_small_patches_where_the_weights_outweigh_the_image(channels, extent, span):
    engine = OnEngine(nn.Conv2d(channels, channels, 3, padding=1), randn(1, channels, extent, extent))
    (kernel,) = (step.kernel for step in engine.regions[0].lowered.schedule.steps if step.kernel.label == "winograd")
    assert kernel.panels.sizes[0] == span * span


def test_grouped_winograd(chance):
    groups = chance.randint(2, 3)
    layer = nn.Conv2d(groups * chance.randint(40, 70), groups * 64, 3, padding=1, groups=groups)
    x = randn(size(chance, 3), layer.in_channels, 20 + size(chance, 20), 20 + size(chance, 20))
    x[0, -1, 5, 7] = math.nan  # its patches are computed directly
    agrees(chance, Model(lambda m, x: m.layer(x), layer=layer), x, kernel="winograd")


def test_a_skip_connection_is_joined_and_padded_without_a_copy(chance):
    channels = 3 + size(chance, 20)
    down, up = nn.Conv2d(3, channels, 1), nn.ConvTranspose2d(channels, channels, 2, 2)
    last = nn.Conv2d(2 * channels, size(chance), 3, padding=1)

    def forward(m, x):
        skip = m.down(x).relu()
        return m.last(torch.cat([skip, m.up(F.max_pool2d(skip, 2))], 1))

    x = randn(size(chance, 3), 3, 2 + 2 * size(chance, 9), 2 + 2 * size(chance, 9))
    engine = agrees(chance, Model(forward, down=down, up=up, last=last), x, kernel="product")
    (region,) = engine.regions
    assert not any(step.node.target is torch.ops.aten.cat.default for step in region.lowered.schedule.steps)


def test_convolutions_at_dynamic_sizes(chance):
    layers = [nn.Conv2d(3, 8, 3, 2, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1), nn.Conv2d(8, 8, 3, 1, 1, groups=8)]
    layers += [nn.ConvTranspose2d(8, 5, 2, 2), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)]
    model, dynamic = Model(lambda m, x: m.net(x), net=nn.Sequential(*layers)), [dict.fromkeys((0, 2, 3), Dim.AUTO)]
    engine = agrees(chance, model, randn(2, 3, 24, 32), kernel="depthwise", dynamic=dynamic)
    for _ in range(3):
        engine.check(randn(size(chance, 3), 3, 12 + size(chance, 30), 12 + size(chance, 30)))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(chance, kind):
    options = {name: chance.random() < 0.6 for name in ("bias", "batch_first", "bidirectional")}
    options |= {"nonlinearity": chance.choice(["tanh", "relu"])} if kind is nn.RNN else {}
    layer = kind(size(chance, 20), size(chance, 150), chance.randint(1, 2), **options)
    x = randn(size(chance, 9), size(chance, 9), layer.input_size)
    states = randn(layer.num_layers * (1 + layer.bidirectional), x.shape[not layer.batch_first], layer.hidden_size)
    model = Model(lambda m, x, h: m.layer(x, (h, h * 2) if kind is nn.LSTM else h), layer=layer)
    assert not agrees(chance, model, x, states, kernel="recurrence").left


def test_transposing(chance):
    x = randn(size(chance, 3), 8 + size(chance), 2, 8 + size(chance)).to(some_float(chance))
    model = Model(lambda m, x, y: (x * y).permute(0, 3, 2, 1).contiguous().relu())
    dynamic = chance.choice([None, [{1: Dim.AUTO}, None]])
    engine = agrees(chance, model, x, randn(x.shape[3]).to(x.dtype), kernel="elementwise", dynamic=dynamic)
    assert [type(step.kernel) for step in engine.regions[0].lowered.schedule.steps] == [Transposition]


def test_gathering_and_patches(chance):
    side, dim = chance.randint(1, 3), chance.randint(0, 3)
    x = randn(2, size(chance, 20), side * chance.randint(3, 6), side * 4)
    index = torch.randint(x.shape[dim], (2, 1, 3, 4))

    def body(m, x, index):
        joined = F.fold(F.unfold(x, side, stride=side).tanh() * 2, x.shape[2:], side, stride=side)
        return (
            x.gather(dim, index),
            joined.unfold(2, 2, side).flatten(3) * 2,
            F.unfold(x, (2, 1), dilation=2, stride=(1, 3)),
        )

    assert not agrees(chance, Model(body), x, index, kernel="elementwise").left


@pytest.mark.parametrize("beta", [0, 0.5])
def test_a_scaled_product_with_an_addend(chance, beta):
    left, right, addend = randn(3, size(chance), 20), randn(3, 20, 9), randn(1, 9)
    addend[0, 0] = math.nan
    model = Model(lambda m, c, a, b: (c.baddbmm(a, b, beta=beta, alpha=3), c.addmm(a[0], b[0], beta=beta)))
    agrees(chance, model, addend, left, right, kernel="product")


@pytest.mark.parametrize("masking", ["none", "causal", "flags", "added", "one query"])
def test_attention(chance, masking):
    batch, key_heads, group, depth = size(chance, 3), size(chance, 3), chance.choice([1, 1, 3]), size(chance, 80)
    queries, keys = 1 if masking == "one query" else size(chance, 150), size(chance, 250)
    keys, features = min(keys, queries) if masking == "causal" else keys, size(chance, 40)
    if masking == "one query":  # whole vectors, which its own kernel takes
        depth, features, keys = 16 * size(chance, 5), 16 * size(chance, 6), size(chance, 700)
        group = chance.choice([1, 3, 7])
    q = randn(batch, queries, key_heads * group, depth).transpose(1, 2) * 2
    k, v = shuffled(chance, randn(batch, key_heads, keys, depth)), randn(batch, key_heads, keys, features)
    mask = torch.rand([chance.choice([1, extent]) for extent in (batch, key_heads * group, queries)] + [keys]) > 0.4
    mask[(0, 0) if masking == "one query" else (..., 0, slice(None))] = False
    if masking == "added":
        mask = torch.where(mask, randn(mask.shape), chance.choice([-math.inf, torch.finfo().min]))

    def attend(m, q, k, v, mask):
        mask = None if masking in ("none", "causal") else mask
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=masking == "causal", enable_gqa=group > 1)

    agrees(chance, Model(attend), q, k, v, mask, kernel="attention")


def test_attention_at_dynamic_lengths(chance):
    model = Model(lambda m, q, k, mask: F.scaled_dot_product_attention(q, k, k, mask))

    def inputs(queries, keys):
        return randn(2, 2, queries, 32), randn(2, 2, keys, 32), torch.rand(2, 1, queries, keys) > 0.3

    queries, keys = Dim("queries"), Dim("keys")
    dynamic = [{2: queries}, {2: keys}, {2: queries, 3: keys}]
    engine = agrees(chance, model, *inputs(5, 7), kernel="attention", dynamic=dynamic)
    for lengths in ((1, 1), (1, 200), (size(chance, 200), size(chance, 300))):
        engine.check(*inputs(*lengths))


def test_norms(chance):
    groups = size(chance, 5)
    x = randn(size(chance, 3), groups * size(chance, 16), 1 + size(chance, 30), 2 + size(chance, 70)) + 3
    channels, dtype = x.shape[1], some_float(chance)
    norms = nn.ModuleList(
        [
            trained(nn.LayerNorm(x.shape[-chance.randint(1, 3) :])),
            trained(nn.RMSNorm(x.shape[-1:])),
            trained(nn.GroupNorm(groups, channels)),
            trained(nn.InstanceNorm2d(channels, affine=True)),
            batch_norm(channels),
        ]
    )
    model = Model(lambda m, x: [norm(x) for norm in m.norms], norms=norms).to(dtype)
    x = chance.choice([x, x.contiguous(memory_format=torch.channels_last)]).to(dtype)
    # Torch's own channels-last group norm is the less exact of the two.
    engine = OnEngine(model, x, guarded=chance.guarded)
    exact = engine.model.double()
    engine.model = lambda x: [each.to(dtype) for each in exact(x.double())]
    engine.check(x)
    assert not engine.left


def test_reductions(chance):
    x = shuffled(chance, randn([size(chance, most) for most in chance.sample([4, 9, 300, 70], 3)]) * 3)
    dim, dims, keep = chance.randrange(3), chance.sample(range(3), chance.randint(1, 3)), chance.random() < 0.5

    def reduce(m, x):
        reductions = (torch.sum, torch.mean, torch.amax, torch.amin)
        plain = [reduction(x.abs(), dims, keep) for reduction in reductions]
        return [*plain, torch.linalg.vector_norm(x, 2, dims, keep), x.softmax(dim), x.log_softmax(dim) + 1]

    engine = agrees(chance, Model(reduce), x, kernel="reduction")
    assert not engine.left
    for special in (math.nan, -math.inf, math.inf):
        engine.check(x.masked_fill(torch.rand(x.shape) < 0.02, special))


@pytest.mark.parametrize("dims", [1, 2, 3])
def test_pooling(chance, dims):
    x = shuffled(chance, randn(size(chance, 3), size(chance, 40), *(2 * chance.randint(3, 6) for _ in range(dims))))
    kernel, stride, ceil = chance.randint(2, 4), chance.randint(1, 3), chance.random() < 0.5
    geometry, counts_padding = (kernel, stride, chance.randint(0, kernel // 2)), chance.random() < 0.5

    def pool(m, x):
        return (
            getattr(F, f"max_pool{dims}d")(x, *geometry, ceil_mode=ceil),
            getattr(F, f"avg_pool{dims}d")(x, *geometry, ceil, counts_padding),
            getattr(F, f"adaptive_avg_pool{dims}d")(x, 2),
        )

    engine = agrees(chance, Model(pool), x, kernel="reduction")
    assert not engine.left
    engine.check(x.masked_fill(torch.rand(x.shape) < 0.02, math.nan))


def test_moving_and_resizing(chance):
    x = shuffled(chance, randn(size(chance, 3), 4 * size(chance, 9), 3 + size(chance, 9), 3 + size(chance, 20)))
    dim, sizes, corners = chance.randrange(4), (size(chance, 30), size(chance, 30)), chance.random() < 0.5
    margins, mode = [chance.randint(0, 3) for _ in range(4)], chance.choice(["reflect", "replicate", "circular"])

    def move(m, x, picks):
        return (
            torch.cat([x, x.relu(), x.abs().narrow(dim, 0, 1)], dim),
            torch.stack([x, -x], dim),
            F.pad(x, margins, value=1.5),
            F.pad(x, margins, mode),
            x.roll((2, -1), (2, 3)),
            x.repeat(2, 1, 1, 2, 1),
            F.pixel_shuffle(x, 2),
            x.index_select(dim, picks),
            F.interpolate(x, scale_factor=(2, 3)),
            F.interpolate(x, sizes, mode="bilinear", align_corners=corners),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        )

    assert not agrees(chance, Model(move), x, torch.randint(x.shape[dim], (5,)), kernel="elementwise").left


@pytest.mark.parametrize("is_tied", [False, True])
def test_embedding(chance, is_tied):
    table = nn.Embedding(size(chance, 300), size(chance)).to(some_float(chance)).float()
    model = Model(lambda m, ids: F.linear(m.table(ids), m.table.weight) if is_tied else m.table(ids) * 2, table=table)
    ids = torch.randint(table.num_embeddings, (size(chance, 4), size(chance, 9)))
    ids[0, 0] = table.num_embeddings - 1
    engine = agrees(chance, model, ids, kernel="elementwise")
    assert len(engine.regions[0].lowered.schedule.constants) == 1
    engine.check(ids.int())
    for outside in (-1, table.num_embeddings, 2**40):
        with pytest.raises(IndexError):
            engine(ids.index_fill(1, torch.tensor([0]), outside))


FUNCTIONS = [
    *(torch.neg, torch.abs, torch.sqrt, torch.rsqrt, torch.reciprocal, torch.floor, torch.ceil, torch.trunc),
    *(torch.round, torch.exp, torch.expm1, torch.log, torch.log1p, torch.erf, torch.tanh, torch.sigmoid, F.relu),
    *(F.relu6, F.silu, F.mish, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.elu, F.softplus),
    *(lambda x, power=power: x**power for power in (2, 3, -1, -2)),
    lambda x: x.clamp(min=0.5),
    lambda x: torch.where(x > 0.1, x, 1 - x),
    lambda x: x.masked_fill(~(x <= 0) & (x != 1), -math.inf),
    lambda x: torch.maximum(x, x.flip(0)) - torch.minimum(x.flip(0), x / 3),
    lambda x: x.bfloat16().float(),
]


def test_functions_over_the_whole_range(chance):
    """Each within a few roundings of its own value, so that small results count as much as large ones."""
    magnitudes = torch.cat([2 ** torch.empty(3000).uniform_(-140, 127), torch.rand(3000) * 12, torch.rand(500) * 110])
    special = torch.tensor([0, 0.5, 1, 2.5, math.inf, math.nan, torch.finfo().max])
    x = torch.cat([magnitudes, -magnitudes, special, -special])
    model = Model(lambda m, x: [function(x) for function in FUNCTIONS])
    engine = OnEngine(model, x, guarded=chance.guarded)
    assert set(engine.left) <= {"aten.flip.default", "aten._assert_tensor_metadata.default"}
    for position, (actual, expected) in enumerate(zip(engine.natively(x), model(x), strict=True)):
        torch.testing.assert_close(
            actual, expected, rtol=1e-6, atol=1e-36, equal_nan=True, msg=lambda m, p=position: f"{p}: {m}"
        )


@pytest.mark.parametrize("approximation", ["none", "tanh"])
def test_gelu(chance, approximation):
    x = torch.cat([torch.linspace(-20, 20, 20001), torch.tensor([1e-20, -1e30, 1e30, -math.inf, math.nan])])
    engine = OnEngine(Model(lambda m, x: F.gelu(x, approximate=approximation)), x, guarded=chance.guarded)
    expected = F.gelu(x.double(), approximate=approximation).float()
    torch.testing.assert_close(engine.natively(x)[0], expected, rtol=5e-7, atol=2e-7, equal_nan=True)


def test_broadcasting_and_dtypes(chance):
    sizes, dtype = [size(chance, most) for most in chance.sample([3, 9, 40, 2100], 3)], some_float(chance)
    x, y = (shuffled(chance, randn([chance.choice([1, each, each]) for each in sizes])).to(dtype) for _ in range(2))
    model = Model(lambda m, x, y, ids: (torch.add(x * y, x, alpha=2).sigmoid() + ids, x > y))
    agrees(chance, model, x, y, torch.randint(-3, 3, sizes[-1:]), kernel="elementwise")


def test_attention_reads_repeated_heads_in_place(chance):
    def repeated(x):
        return x[:, :, None].expand(-1, -1, 3, -1, -1).flatten(1, 2)

    model = Model(lambda m, q, k, v: F.scaled_dot_product_attention(q, repeated(-k), (-v).repeat_interleave(3, 1)))
    shared = Model(lambda m, q, k, v: F.scaled_dot_product_attention(q, -k, -v, enable_gqa=True))
    keys = (2, 2, size(chance), size(chance))
    inputs = randn(2, 6, size(chance), keys[-1]), randn(keys), randn(keys)
    assert agrees(chance, model, *inputs, kernel="attention").kernels == OnEngine(shared, *inputs).kernels
