"""Each model is built for one size, so the same one built for another gives the right answers."""

import json
import random

import numpy as np
import onnx
import pytest
from builders import assert_same_outputs, floats, model, run, saved

from onnx_gpt2_tools import InputError, MismatchError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface.sizes import tables

SIDE = 16  # also the number of channels, so that a number which only equals the size is everywhere


def net(body, height=SIDE, width=SIDE, rank=4, opset=17, **constants):
    """`body` reads `m`, a map of the picture's size, and `half`, one of half that."""
    text = f"""(float[1, 3, {height}, {width}] x) => (float[{", ".join("?" * rank)}] y) {{
        m = Conv<pads=[1, 1, 1, 1]>(x, first)  half = Conv<pads=[1, 1, 1, 1], strides=[2, 2]>(m, second)  {body} }}"""
    weights = {"first": floats(SIDE, 3, 3, 3) / 5, "second": floats(SIDE, SIDE, 3, 3, seed=1) / 12}
    return model(text, opset, **weights, **constants)


def picture(height, width):
    return {"x": floats(1, 3, height, width, seed=height)}


def halved(size):
    return (size + 1) // 2


def unet(h, w):
    body = 'up = Resize<mode="linear">(half, , , size)  y = Concat<axis=1>(m, up)'
    return net(body, h, w, size=[1, SIDE, h, w])


def enlarged(h, w):
    return net("y = Resize(m, , , size)", h, w, size=[1, SIDE, 3 * h, 3 * w])


def detector(h, w):
    """Two scales are joined, and each place has its centre and its stride."""
    maps = [(h, w, 1), (halved(h), halved(w), 2)]
    centres = [(np.indices((rows, columns)).reshape(2, -1) + 0.5) * stride for rows, columns, stride in maps]
    grid = np.tile(np.concatenate(centres, 1), (SIDE // 2, 1)).astype(np.float32)
    body = "a = Reshape(m, fine)  b = Reshape(half, coarse)  all = Concat<axis=2>(a, b)  y = Add(all, grid)"
    return net(body, h, w, 3, fine=[1, SIDE, h * w], coarse=[1, SIDE, -1], grid=grid)


def shuffled(h, w):
    """Blocks of 2 x 2 go to the channels, by Reshapes."""
    body = """apart = Reshape(m, blocks)  moved = Transpose<perm=[0, 1, 3, 5, 2, 4]>(apart)  deep = Reshape(moved, size)
        wide = DepthToSpace<blocksize=2, mode="CRD">(deep)  y = Add(wide, m)"""
    return net(body, h, w, blocks=[1, SIDE, h // 2, 2, w // 2, 2], size=[1, 4 * SIDE, h // 2, w // 2])


def cropped(h, w):
    """As the first U-Net crops its skip connections."""
    body = "inner = Conv(m, second)  skip = Slice(m, starts, ends, axes)  y = Add(inner, skip)"
    return net(body, h, w, starts=[1, 1], ends=[h - 1, w - 1], axes=[2, 3])


def counted_channels(h, w):
    body = "last = Transpose<perm=[0, 2, 3, 1]>(m)  scaled = Mul(last, counts)  y = Reshape(scaled, size)"
    return net(body, h, w, 3, counts=np.arange(SIDE, dtype=np.float32), size=[h, w, SIDE])


def classifier(h, w):
    body = f"mean = AveragePool<kernel_shape=[{h}, {w}]>(m)  flat = Flatten(mean)  y = MatMul(flat, head)"
    return net(body, h, w, 2, head=floats(SIDE, 2))


def context(h, w):
    """The mean of the map is spread over it again."""
    body = "mean = GlobalAveragePool(half)  spread = Expand(mean, size)  act = Relu(spread)  y = Concat<axis=1>(m, act)"
    return net(body, h, w, size=[1, SIDE, h, w])


def with_a_class_token(h, w):
    body = """flat = Reshape(m, row)  all = Concat<axis=2>(token, flat)  p = Softmax(all)
        rest = Slice(p, one, end, two)  y = Reshape(rest, size)"""
    bounds = {"one": [1], "end": [h * w + 1], "two": [2]}
    return net(body, h, w, row=[1, SIDE, h * w], token=floats(1, SIDE, 1), size=[1, SIDE, h, w], **bounds)


def resized_for_its_weights(h, w):
    body = 'small = Resize<mode="linear">(m, , , size)  flat = Flatten(small)  y = MatMul(flat, head)'
    return net(body, h, w, 2, size=[1, SIDE, 4, 4], head=floats(SIDE * 16, 2) / 16)


def framed(h, w):
    """Only the weights tell that the rows are cut into two frames of 8, and not into two halves."""
    body = "frames = Reshape(m, size)  y = MatMul(frames, head)"
    return net(body, h, w, 5, size=[1, SIDE, h, w // 8, 8], head=floats(8, 2))


def written_in_place(h, w):
    body = "part = Slice(m, nought, two, one)  new = Neg(part)  y = ScatterND(m, places, new)"
    return net(body, h, w, nought=[0], one=[1], two=[2], places=np.moveaxis(np.indices((1, 2, h, w)), 0, -1))


@pytest.mark.parametrize(
    ("build", "other_sizes"),
    [
        (unet, "compared"),
        (enlarged, "compared"),
        (detector, "compared"),
        (shuffled, "compared"),
        (cropped, "compared"),
        (counted_channels, "compared"),
        (written_in_place, "compared"),
        (classifier, "only run"),
        (context, "only run"),
        (with_a_class_token, "only run"),
        (resized_for_its_weights, "only run"),
    ],
)
def test_it_is_right_at_other_sizes(build, other_sizes):
    result = transform(build(SIDE, SIDE), "dynamic-size")
    assert result.report.steps[0].coverage.other_sizes == other_sizes
    assert protos.dims(result.model.graph.input[0].type) == [1, 3, "height", "width"]
    for size in [(6, 10), (22, 18)] + [(7, 21)] * (build is not shuffled):
        assert_same_outputs(build(*size), result.model, picture(*size))


def test_frames_of_a_fixed_size():
    assert_same_outputs(framed(5, 40), transform(framed(SIDE, SIDE), "dynamic-size").model, picture(5, 40))


def random_chain(seed, length):
    """A sound goes through layers that change its length, and then to a Reshape that states it."""
    draw = random.Random(seed)
    layers = []
    for index in range(4):
        span, stride, pad = draw.choice([2, 3]), draw.choice([1, 2, 3]), draw.choice([0, 1])
        window = f"kernel_shape=[{span}], strides=[{stride}]"
        layer = draw.choice(
            [
                f"Conv<{window}, pads=[{pad}, {pad}], dilations=[{draw.choice([1, 2])}]>(v{index}, w{span})",
                f'Conv<{window}, auto_pad="SAME_UPPER">(v{index}, w{span})',
                f"MaxPool<{window}, pads=[{pad}, {pad}], ceil_mode={draw.choice([0, 1]) * (stride < span)}>(v{index})",
                f"ConvTranspose<{window}, pads=[{pad}, 0]>(v{index}, w{span})",
                f'Pad<mode="{draw.choice(["constant", "reflect", "edge"])}">(v{index}, pads)',
                f'Resize<mode="{draw.choice(["nearest", "linear"])}">(v{index}, , scales)',
                f"Slice(v{index}, one, minus_two, two, two)",
            ]
        )
        layers.append(f"v{index + 1} = {layer}")
    weights = {"w2": floats(2, 2, 2), "w3": floats(2, 2, 3), "pads": [0, 0, 2, 0, 0, 2], "one": [1], "two": [2]}
    weights |= {"minus_two": [-2], "scales": np.float32([1, 1, 2])}

    def build(end, **constants):
        text = f"(float[1, 2, {length}] v0) => (float[?, ?, ?] y) {{ {'  '.join(layers)}  {end} }}"
        return model(text, **weights, **constants)

    size = run(build("y = Identity(v4)"), {"v0": floats(1, 2, length)})[0].shape[2]
    counted = np.arange(size, dtype=np.float32)
    return build("rows = Reshape(v4, size)  y = Add(rows, counted)", size=[2, 1, size], counted=counted)


@pytest.mark.parametrize("seed", range(20))
def test_random_layers_on_a_sound(seed):
    result = transform(random_chain(seed, 600), "dynamic-size")
    assert result.report.steps[0].coverage.other_sizes == "compared"
    for length in random.Random(seed).sample(range(400, 800), 2):
        assert_same_outputs(random_chain(seed, length), result.model, {"v0": floats(1, 2, length)})


@pytest.mark.parametrize(
    "body",
    [
        "up = Resize(half, , scales)  y = Add(m, up)",
        "y = Conv<pads=[0, 0, 1, 1], strides=[2, 2]>(m, second)",  # TensorFlow's padding for an even size
    ],
)
def test_it_says_which_multiples_and_fails_at_others(body):
    result = transform(net(body, scales=np.float32([1, 1, 2, 2])), "dynamic-size,optimize")
    assert "the height must be a multiple of 2" in result.report.steps[0].notes
    assert_same_outputs(net(body, 6, 20, scales=np.float32([1, 1, 2, 2])), result.model, picture(6, 20))
    with pytest.raises(Exception, match="ONNXRuntimeError"):
        run(result.model, picture(7, 20))


def test_from_one_fixed_size_to_another():
    changed = transform(detector(SIDE, SIDE), "dynamic-size,static-shapes:height=8:width=12,cleanup").model
    assert protos.dims(changed.graph.output[0].type) == [1, SIDE, 8 * 12 + 4 * 6]
    assert_same_outputs(detector(8, 12), changed, picture(8, 12))


def test_a_fixed_size_that_is_no_multiple_is_refused():
    with pytest.raises(RefusedError, match="at the new sizes"):
        transform(shuffled(SIDE, SIDE), "dynamic-size,static-shapes:height=7:width=12")


@pytest.mark.parametrize("passes", ["dynamic-batch,dynamic-size", "dynamic-size,dynamic-batch"])
def test_with_any_batch(passes):
    pictures = floats(2, 3, 6, 10)
    expected = np.concatenate([run(detector(6, 10), {"x": one[None]})[0] for one in pictures])
    np.testing.assert_allclose(
        run(transform(detector(SIDE, SIDE), passes).model, {"x": pictures})[0], expected, atol=1e-5
    )


def test_named_axes_and_dims():
    freed = transform(unet(SIDE, SIDE), "dynamic-size:inputs=x.-1:dims=columns").model
    assert protos.dims(freed.graph.output[0].type) == [None, None, None, "columns"]
    assert_same_outputs(unet(SIDE, 6), freed, picture(SIDE, 6))


@pytest.mark.parametrize(("dims", "freed"), [("1, 8, 8, 3", [1, "height", "width", 3]), ("1, 8, 8", [1, "length", 8])])
def test_channels_may_come_last(dims, freed):
    text = f"(float[{dims}] x) => (float[{dims}] y) {{ y = MatMul(x, w) }}"
    result = transform(model(text, w=floats(freed[-1], freed[-1])), "dynamic-size").model
    assert protos.dims(result.graph.input[0].type) == freed


def test_every_verdict_says_that_other_sizes_were_only_run(tmp_path, command):
    source = saved(classifier(SIDE, SIDE), tmp_path / "model.onnx")
    words = "only run, and not compared"
    for report in (tmp_path / "report.json", tmp_path / "report.html"):
        done = command("transform", source, "--passes", "dynamic-size", "-o", tmp_path / "out.onnx", "--report", report)
        assert words in " ".join(done.stdout.split())
        assert words in report.read_text()
    assert json.loads((tmp_path / "report.json").read_text())["steps"][0]["coverage"]["other_sizes"] == "only run"


def test_one_output_is_compared_and_another_only_run():
    both = classifier(SIDE, SIDE)
    both.graph.output.append(onnx.helper.make_tensor_value_info("half", onnx.TensorProto.FLOAT, [1, SIDE, 8, 8]))
    [step] = transform(both, "dynamic-size").report.steps
    assert step.coverage.other_sizes == "partly compared"
    assert step.notes[-1].endswith("not compared: 'y'")


def test_the_verifier_catches_a_grid_that_is_right_only_at_the_traced_size(monkeypatch):
    def from_the_far_edge(sizer, extent, axis, rank):
        return sizer.op.Add(places(sizer, extent, axis, rank), sizer.op.Sub([extent.traced], sizer.extent(extent)))

    places = tables._places
    monkeypatch.setattr(tables, "_places", from_the_far_edge)
    with pytest.raises(MismatchError, match="output 'y' differs"):
        transform(detector(SIDE, SIDE), "dynamic-size")


PER_PLACE = "Add node 'y' has a weight for each place"
BRANCHES = """size = Shape<start=3>(x)  is_large = Greater(size, c)  y = If(is_large) <
    then_branch = a () => (float[?, ?, ?, ?] up) { up = Relu(m) },
    else_branch = b () => (float[?, ?, ?, ?] down) { down = Neg(m) }>"""


@pytest.mark.parametrize(
    ("body", "constant", "says"),
    [
        ("y = Add(m, c)", floats(SIDE, SIDE), PER_PLACE),
        ("y = Add(m, c)", np.linspace(0, 1, SIDE, dtype=np.float32), PER_PLACE),
        ("y = Add(m, c)", np.arange(-8, 8, dtype=np.float32), PER_PLACE),
        ("y = Add(m, c)", np.arange(SIDE, dtype=np.float32)[::-1], PER_PLACE),
        ("y = MatMul(m, c)", floats(SIDE, 2), "MatMul node 'y' has a weight for each place"),
        ("y = Conv(half, c)", floats(2, SIDE, 8, 8), "Conv node 'y' has a weight for each place"),
        ("t = Transpose<perm=[0, 1, 3, 2]>(m)  y = Add(m, t)", 0, "Add node 'y' needs two sizes to be equal"),
        ("y = Resize(m, , , c)", [1, SIDE, 8, 8], "Resize node 'y' .* may or may not be meant to be fixed"),
        ("y = AveragePool<kernel_shape=[8, 8], strides=[8, 8]>(m)", 0, "AveragePool node 'y' has windows of 8"),
        ("s = ReduceSum(x)  y = Div(s, c)", np.float32(3 * SIDE * SIDE), "Div node 'y' applies 768"),
        ("t = Transpose<perm=[0, 1, 3, 2]>(x)  s = MatMul(x, t)  y = Div(s, c)", np.float32(3 * SIDE), "applies 48"),
        ('s = Einsum<equation="bchw,bdhw->bcd">(x, x)  y = Mul(s, c)', np.float32(1 / 768), "combines 256 entries"),
        ("s = ReduceSum(x)  t = Transpose(s)  y = Div(t, c)", np.float32(768), "Div node 'y' applies 768"),
        ("s = Div(x, c)  y = ReduceSum(s)", np.float32(768), "Div node 's' applies 768"),
        ("s = ReduceL2<axes=[2, 3]>(x)  r = Sqrt(c)  y = Div(s, r)", np.float32(256), "Div node 'y' applies 16"),
        ("i = ArgMax<axis=3>(x)  f = Cast<to=1>(i)  y = Div(f, c)", np.float32(SIDE), "Div node 'y' applies 16"),
        ("y, z = Split<axis=3>(m)", 0, "Split node 'y' splits the freed dim"),
        ("y = Gather<axis=3>(m, c)", [8], "Gather node 'y' reads fixed places"),
        ("y = Reshape(m, c)", [SIDE, SIDE, 4, 4], "Reshape node 'y' .* where the freed dim goes"),
        ("y = Identity(c)", np.arange(SIDE, dtype=np.float32), "output 'y' is a constant"),
        (BRANCHES, [10], "If node 'y' chooses its branch by the width"),
    ],
)
def test_refusals_name_the_node(body, constant, says):
    with pytest.raises(RefusedError, match=says):
        transform(net(body, c=constant), "dynamic-size", verify=False)


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ("dims=a", "must list 2 names"),
        ("dims=a+a", "one name"),
        ("dims=32+32", "not a name"),
        ("inputs=x.4", "no axis 4"),
    ],
)
def test_bad_options(options, says):
    with pytest.raises(InputError, match=says):
        transform(unet(SIDE, SIDE), f"dynamic-size:{options}", verify=False)


def test_a_text_is_sent_to_dynamic_length():
    text = model("(int64[1, 8] input_ids) => (float[1, 8, 4] y) { y = Gather(wte, input_ids) }", wte=floats(9, 4))
    with pytest.raises(RefusedError, match="Use dynamic-length"):
        transform(text, "dynamic-size", verify=False)


@pytest.mark.interop
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_exports_of_a_detector(dynamo, tmp_path):
    import torch
    from exports import export

    def call(layers, x):
        fine = layers[0](x)
        coarse = layers[1](fine)
        fine = fine + torch.nn.functional.interpolate(coarse, size=fine.shape[2:], mode="bilinear")
        boxes = []
        for stride, found in ((2, fine), (4, coarse)):
            rows, columns = found.shape[2:]
            grid = torch.stack(torch.meshgrid(torch.arange(rows), torch.arange(columns), indexing="ij"), 2)
            offsets = found.view(1, 3, 2, rows, columns).permute(0, 1, 3, 4, 2).sigmoid()
            boxes.append(((offsets + grid - 0.5) * stride).reshape(1, 3 * rows * columns, 2))
        return torch.cat(boxes, 1)

    torch.manual_seed(0)
    layers = torch.nn.ModuleList(torch.nn.Conv2d(channels, 6, 3, 2, 1) for channels in (3, 6))
    path = export(layers, call, {"x": (torch.randn(1, 3, 32, 32), {})}, tmp_path / "static.onnx", dynamo)
    given = picture(21, 50)
    expected = call(layers, torch.from_numpy(given["x"])).detach().numpy()
    np.testing.assert_allclose(run(transform(path, "dynamic-size").model, given)[0], expected, atol=1e-4)


def test_a_table_that_is_resized_to_its_own_channels_is_read():
    """TorchScript writes `interpolate` so, as for a vision transformer's positions."""
    body = """dims = Shape(table)  channels = Slice(dims, zero, two, zero)  size = Concat<axis=0>(channels, sides)
        positions = Resize(table, , , size)  y = Add(m, positions)"""
    original = net(body, table=floats(1, SIDE, 5, 5), zero=[0], two=[2], sides=[SIDE, SIDE])
    with pytest.raises(RefusedError, match="has a weight for each place"):
        transform(original, "dynamic-size")
