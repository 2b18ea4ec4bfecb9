"""The back end of torch.compile, against eager mode."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

import sessile
from torch_support import assert_close, compiled

pytestmark = [
    pytest.mark.filterwarnings("error:Sessile leaves"),
    pytest.mark.usefixtures("programs"),
]


def results_and_gradients(function, inputs, leaves):
    torch.manual_seed(1)
    result = function(*inputs)
    return result, torch.autograd.grad(result.sin().sum(), leaves)


def network():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=2, dilation=2, groups=4),
        nn.GroupNorm(2, 8),
        nn.Upsample(scale_factor=2),
        nn.ConvTranspose2d(8, 6, 3, 2, 1, 1),
        nn.AvgPool2d(2),
        nn.SiLU(),
        nn.AdaptiveAvgPool2d(3),
        nn.Flatten(),
        nn.Linear(54, 5),
    )


FUNCTIONS = {
    "arithmetic": lambda x: (x.abs() ** 1.5 - 2 * x.erf()) / (1 + x.exp()) + x.clamp(-1, 0.5) % 0.3,
    "promotion": lambda x: (x.long() // 2 + 0.5) * (x > 0) + (x.int() == 1.0) + x.half(),
    "movement": lambda x: torch.cat(
        [x.mT.flip(1).flatten()[1::3], x.roll(2, 1).unbind()[1][0], x[0].diagonal()]
    ),
    "padding": lambda x: functional.pad(
        functional.pad(x, (2, 1), "reflect"), (1, -1, 0, 2), value=3
    ),
    "indexing": lambda x: (
        x[:, torch.tensor([2, -1]), x.argmax(1)[0, :2] % 4]
        + x.gather(2, x.argsort(2)[..., :2])[:, 0]
    ),
    "scatter": lambda x: x.scatter_reduce(2, x.topk(3).indices, x[..., :3] * 2, "amax").index_add(
        1, torch.tensor([0, 0]), x[:, :2]
    ),
    "reductions": lambda x: x.var(1) + x.logsumexp(1) + x.cumsum(0).max(1).values + x.norm(dim=1),
    "resampling": lambda x: (
        functional.interpolate(x[None], scale_factor=1.5, mode="bilinear")
        + functional.interpolate(x[None], scale_factor=1.5)
    ),
    "pooling": lambda x: functional.adaptive_max_pool2d(x, (3, 4)),
    "loss": lambda x: functional.cross_entropy(x, x.argmin(1), label_smoothing=0.1),
    "grouped attention": lambda x: functional.scaled_dot_product_attention(
        x.repeat(2, 1, 1)[None], x[None], x[None].cos(), is_causal=True, enable_gqa=True
    ),
    "masked attention": lambda x: functional.scaled_dot_product_attention(
        *[x[None]] * 3, x[0, :, :1] * x[1, :, 0].abs() > 0
    ),
    "edges": lambda x: functional.pad(x, (2, 1, 0, 3), "replicate"),
    "empty constant": lambda x: torch.cat([torch.tensor([]), x], 1) * 2,
    "strides": lambda x: (x + 1).mT.as_strided((3, 4), (5, 2), 7) * 2,
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_and_gradients(name, dynamic):
    function, x = FUNCTIONS[name], torch.randn(3, 5, 6, requires_grad=True)
    actual = results_and_gradients(compiled(function, dynamic=dynamic), [x], [x])
    assert_close(actual, results_and_gradients(function, [x], [x]))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats(dtype):
    model = nn.Sequential(nn.Linear(16, 8), nn.LayerNorm(8), nn.GELU()).to(dtype)
    x = torch.randn(4, 16, dtype=dtype)
    tolerance = 8 * torch.finfo(dtype).eps
    assert_close(compiled(model)(x), model(x), rtol=tolerance, atol=tolerance)


def test_training_a_convolutional_network():
    model, x = network(), torch.randn(4, 3, 20, 18, requires_grad=True)
    twin = copy.deepcopy(model)
    actual = results_and_gradients(compiled(model), [x], [x, *model.parameters()])
    assert_close(actual, results_and_gradients(twin, [x], [x, *twin.parameters()]))
    assert_close(model.state_dict(), twin.state_dict())


def test_training_a_transformer_layer():
    layer = nn.TransformerEncoderLayer(32, 4, 64, 0, "gelu", batch_first=True)
    x = torch.randn(2, 9, 32, requires_grad=True)
    leaves = [x, *layer.parameters()]
    assert_close(*(results_and_gradients(each, [x], leaves) for each in (compiled(layer), layer)))


@pytest.mark.parametrize("norm_first", [False, True])
@torch.no_grad()
def test_fused_layers_for_inference(norm_first):
    layer = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=norm_first).eval()
    x, padding = torch.randn(2, 5, 32), torch.arange(5) > torch.tensor([[4], [2]])
    future = torch.ones(5, 5, dtype=torch.bool).triu(1)
    for masks in [(None, None), (future, None), (None, padding), (future, padding)]:
        assert_close(compiled(layer)(x, *masks), layer(x, *masks))

    def attend(x):
        return layer.self_attn(x, x, x, padding)

    assert_close(compiled(attend)(x), attend(x))


def test_dropout_draws_what_eager_mode_draws(programs):
    model = nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.3), nn.Linear(8, 8), nn.Dropout(0.5))
    inputs, leaves = [torch.randn(6, 8)], list(model.parameters())
    actual = results_and_gradients(compiled(model), inputs, leaves)
    assert_close(actual, results_and_gradients(model, inputs, leaves))
    assert len(programs) == 2


@torch.no_grad()
def test_open_shapes_are_compiled_once(programs):
    model = network().eval()
    function = compiled(model, dynamic=True)
    for shape in [(2, 3, 21, 30), (5, 3, 26, 23), (4, 3, 33, 41)]:
        x = torch.randn(shape)
        assert_close(function(x), model(x))
    assert len(programs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_numbers_as_arguments(dynamic):
    def function(x, count, scale):
        return (
            functional.pad(x[: count + 4], (0, 0, 2, max(count, -1) % 7 - 1)) * scale
            + count
            + x.shape[0] ** -0.5
        )

    x, fast = torch.randn(9, 2), compiled(function, dynamic=dynamic)
    for arguments in [(3, 0.5), (5, 1.5), (-2, -1.0), (2**33, 2.0)]:
        assert_close(fast(x, *arguments), function(x, *arguments))


@pytest.mark.parametrize("dynamic", [False, True])
def test_strided_tensors_are_read_and_written_in_place(dynamic, programs):
    whole = torch.randn(4, 5, 6, 7)
    function = compiled(lambda x: x.sin(), dynamic=dynamic)
    views = [
        whole.contiguous(memory_format=torch.channels_last),
        whole.mT,
        whole[1:, ::2, :, 3:],
        whole[:, :1].expand(4, 3, 6, 7),
    ]
    for view in views:
        assert_close(function(view), view.sin(), check_stride=True)
        with torch.profiler.profile() as profile:
            function(view)
        assert not {"aten::copy_", "aten::sin"} & {event.name for event in profile.events()}
    assert [report["copies"] for report in programs] == [[]] * len(views)


def test_outputs_alias_as_in_eager_mode():
    def function(x):
        y = x + 1
        return x[1:].t(), y, y[:, ::2], x.clone()

    x = torch.zeros(3, 4)
    view, whole, part, clone = compiled(function)(x)
    x += 5
    whole += 1
    assert [each.unique().item() for each in (view, whole, part, clone)] == [5, 2, 2, 0]


def test_a_cache_is_updated_without_a_copy(programs):
    def step(cache, row, position):
        cache.index_copy_(0, position, row.cos())
        return cache.sum(0)

    cache, expected, function = torch.zeros(512, 8), torch.zeros(512, 8), compiled(step)
    for position in (3, 9):
        arguments = torch.randn(1, 8), torch.tensor([position])
        assert_close(function(cache, *arguments), step(expected, *arguments))
    assert_close(cache, expected)
    assert cache._version > 0
    assert max((each["bytes"] for each in programs[0]["copies"]), default=0) < 512


@pytest.mark.parametrize(
    "arguments",
    [
        lambda x: (x, x + 1),
        lambda x: (x.mT, x + 1),
        lambda x: (x, x),
        lambda x: (x[:3], x[1:]),
    ],
)
def test_mutation(arguments):
    # Inputs that overlap in part are written back by PyTorch. A mark would yield to the module's.
    warnings.filterwarnings("ignore", "Sessile leaves aten.as_strided_scatter")

    def function(x, y):
        before = x.clone()
        x[1] = y[0] * 2
        y.add_(x.cos())
        return before, x, x * y

    actual, expected = (torch.arange(16.0).view(4, 4) for _ in range(2))
    assert_close(compiled(function)(*arguments(actual)), function(*arguments(expected)))
    assert_close(actual, expected)


def test_what_sessile_lacks_stays_in_pytorch_with_one_warning():
    def function(x):
        return torch.special.bessel_j0(torch.special.bessel_j0(x.mT + 1).cos()).sum(0)

    x = torch.randn(3, 4)
    with pytest.warns(UserWarning) as caught:
        assert_close(compiled(function)(x), function(x))
    assert [str(each.message) for each in caught if "Sessile" in str(each.message)] == [
        "Sessile leaves aten.special_bessel_j0.default to PyTorch: it has no translation"
    ]


def test_sizes_that_depend_on_values():
    def function(x):
        return (x[x > 0] * 2).cumsum(0)

    fast = compiled(function)
    with pytest.warns(UserWarning, match="aten.index.Tensor"):
        for x in (torch.randn(20), -torch.ones(20), torch.eye(20)[3]):
            assert_close(fast(x), function(x))


@pytest.mark.parametrize("index", [5, -1])
def test_an_index_out_of_range_is_an_error(index):
    with pytest.raises(sessile.Error, match="out of range"):
        compiled(nn.Embedding(5, 3))(torch.tensor([1, index]))


@pytest.mark.parametrize(
    "function",
    [
        torch.floor_divide,
        torch.remainder,
        torch.fmod,
        lambda a, b: a.div(b, rounding_mode="trunc"),
    ],
)
def test_integer_division_by_zero_is_an_error(function):
    a, b, fast = torch.tensor([7, -7]), torch.tensor([2, 3]), compiled(function)
    with pytest.raises(sessile.Error, match="integer division by zero"):
        fast(a, b - 2)
    assert_close(fast(a, b), function(a, b))


@pytest.mark.filterwarnings("ignore:Sessile leaves")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.byte().clamp(300, 400),
        lambda x: x.half().masked_fill(x > 0, -1e9),
        lambda x: torch.full_like(x.char(), 300),
        lambda x: x.long() // 0,
        lambda x: x.long() ** -1,
        lambda x: x.index_add(0, -x.long(), x),
        lambda x: x.index_copy(0, -x.long(), x),
        lambda x: functional.max_unpool1d(x[None], -x.long()[None], 2),
        lambda x: functional.one_hot(x.long(), 2),
        lambda x: functional.binary_cross_entropy(x, x),
        lambda x: functional.nll_loss(x[None], -x[:1].long()),
    ],
)
def test_what_eager_mode_refuses_is_refused(function):
    for each in function, compiled(function):
        with pytest.raises((RuntimeError, IndexError, sessile.Error)):
            each(torch.tensor([1.0, 2.0]))


def test_slices_by_index():
    def function(x, rows):
        return x.index_fill(0, -1 - rows, 3), x.index_add(1, rows, x[:, :2], alpha=2).index_copy(
            0, rows, x[:2]
        )

    inputs = torch.randn(4, 3), torch.tensor([2, 0])
    assert_close(compiled(function)(*inputs), function(*inputs))


@pytest.mark.parametrize("dynamic", [False, True])
def test_bounds_beyond_a_type_clamp_nothing(dynamic):
    def function(a, b, high):
        return a.clamp(-1, high), a.clamp_min(-300), functional.hardtanh(b, -200.0, 50.0)

    inputs = torch.tensor([0, 200], dtype=torch.uint8), torch.tensor([-5, 100], dtype=torch.int8)
    expected = inputs[0], inputs[0], torch.tensor([-5, 50], dtype=torch.int8)
    assert_close(compiled(function, dynamic=dynamic)(*inputs, 256), expected)


def test_statistics_are_finite_and_accurate_where_eager_modes_are():
    def function(x):
        norms = [torch.linalg.vector_norm(x, order, 0) for order in (1, 2, torch.inf)]
        return *torch.std_mean(x, 0), x.var(0), x.cumsum(0), x.logsumexp(0), *norms

    fast, x = compiled(function, dynamic=True), torch.randn(3000, 4)
    for values in x * 1e-25, x * 1e17, x * 1e20, x + 1000:
        for actual, expected in zip(fast(values), function(values), strict=True):
            kept = expected.isfinite()
            assert_close(actual[kept], expected[kept], atol=1e-5 * float(values.abs().max()))


@pytest.mark.parametrize(
    "function",
    [nn.Dropout(0.3), nn.AlphaDropout(), lambda x: x * torch.empty_like(x).bernoulli_(0.4)],
)
def test_a_seed_gives_eager_modes_mask_for_any_strides(function):
    x = torch.randn(2, 4, 3, 6)
    for each in x, x.to(memory_format=torch.channels_last), x.mT, x[..., ::2]:
        results = []
        for dropout in function, compiled(function):
            torch.manual_seed(0)
            results.append(dropout(each))
        assert_close(*results)


@pytest.mark.parametrize(
    "cotangent", [torch._efficientzerotensor(4), torch._neg_view(torch.arange(4.0))]
)
def test_cotangents_that_differ_from_their_memory(cotangent):
    x = torch.ones(4, requires_grad=True)
    (gradient,) = torch.autograd.grad(compiled(lambda x: x * x)(x), x, cotangent)
    assert gradient.tolist() == [2 * each for each in cotangent.clone().tolist()]


@torch.no_grad()
def test_options(target, programs):
    model, x = nn.Linear(8, 8), torch.randn(2, 8)
    assert_close(
        compiled(model, options={"target": target, "threads": 1, "freeze": False})(x), model(x)
    )
    assert (programs[0]["target"], len(programs[0]["names"])) == (target, 3)
    with pytest.raises(Exception, match="unknown option 'speed'"):
        compiled(torch.sin, options={"speed": 11})(x)


@torch.no_grad()
def test_pretrained_resnet():
    import timm

    model, x = (
        timm.create_model("hf_hub:timm/resnet18.a1_in1k", pretrained=True).eval(),
        torch.randn(2, 3, 224, 224),
    )
    assert_close(compiled(model)(x), model(x))


@torch.no_grad()
def test_pretrained_distilbert(programs):
    import transformers

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    tokenizer, function = transformers.AutoTokenizer.from_pretrained(name), compiled(model)
    for texts, labels in [
        (["A warm and clever film.", "Dull."], [1, 0]),
        (["Awful.", "I loved every single minute of it, twice.", "Fine work"], [0, 1, 1]),
    ]:
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        logits = function(**inputs).logits
        assert_close(logits, model(**inputs).logits)
        assert logits.argmax(1).tolist() == labels
    # Its weights lie in a mapped file, and are constants all the same.
    assert min(report["weight_bytes"] for report in programs) > 250e6


def test_outputs_are_tensors_of_their_own():
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last)
    layer = nn.Conv2d(3, 4, 1)
    gradients = [
        torch.autograd.grad(function(x).relu_().sum(), layer.weight)
        for function in (compiled(layer), layer)
    ]
    assert_close(*gradients)
    assert compiled(lambda x: x + 1)(torch.ones(3)).resize_(9)[:3].tolist() == [2, 2, 2]


def test_a_large_output_is_recycled_only_when_nothing_can_reach_it():
    function, x = compiled(lambda x: x + 1), torch.zeros(1 << 19)
    holders = [
        torch.Tensor.detach,
        torch.Tensor.numpy,
        torch.Tensor.untyped_storage,
        torch._lazy_clone,
    ]
    for hold in holders:
        held = hold(function(x))
        addresses = {function(x + 1).data_ptr() for _ in range(4)}
        kept = torch.empty(0).set_(held) if isinstance(held, torch.UntypedStorage) else held
        assert kept[-1] == 1
        assert len(addresses) <= 2
    assert function(x).resize_(1 << 20)[0] == 1


def test_frozen_weights_can_be_swapped():
    layer, x = nn.Linear(4, 4), torch.ones(4)
    function = compiled(layer)
    with torch.no_grad():
        function(x)
        for weight in layer.parameters():
            torch.utils.swap_tensors(weight, nn.Parameter(torch.randn_like(weight)))
            assert_close(function(x), layer(x))
