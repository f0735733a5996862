import numpy as np
import pytest
from builders import Edit, floats, model, run, swap_op

from onnx_gpt2_tools import InputError, Log, MismatchError, RefusedError, protos, transform
from onnx_gpt2_tools.passes.interface.pixels import TakePixels

PIXELS = np.random.default_rng(0).integers(0, 256, (2, 3, 6, 7), np.uint8)
IMAGENET = "mean=0.485+0.456+0.406:std=0.229+0.224+0.225"
MEAN, STD = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
NORMALISED = (PIXELS / np.float32(255) - MEAN) / STD


def copying(dims="N, 3, H, W", dtype="float"):
    return model(f"({dtype}[{dims}] image) => ({dtype}[{dims}] y) {{ y = Identity(image) }}")


def convolving(dims="N, 3, H, W"):
    text = f"(float[{dims}] image) => (float[N, 64, ?, ?] y) {{ c = Conv(image, w) y = Relu(c) }}"
    return model(text, w=floats(64, 3, 5, 5))


@pytest.mark.parametrize(
    ("options", "fed", "wanted"),
    [
        ("", PIXELS, PIXELS / np.float32(255)),
        (":divide-by=1", PIXELS, np.float32(PIXELS)),
        (":mean=127.5:std=128", PIXELS, (np.float32(PIXELS) - 127.5) / 128),
        (f":{IMAGENET}", PIXELS, NORMALISED),
        (f":{IMAGENET}:bgr=true:channels-last=true", PIXELS.transpose(0, 2, 3, 1)[..., ::-1], NORMALISED),
    ],
)
def test_the_very_floats_that_numpy_gives(options, fed, wanted):
    result = transform(copying(), f"take-pixels{options}").model
    np.testing.assert_array_equal(run(result, {"image": fed})[0], wanted, strict=True)


@pytest.mark.parametrize(("option", "dims"), [("", ["N", 6, 7, 3]), (":channels-last=false", ["N", 3, 6, 7])])
def test_a_float16_model_whose_channels_are_last(option, dims):
    result = transform(copying("N, 6, 7, 3", "float16"), f"take-pixels:{IMAGENET}{option}").model
    assert protos.dims(result.graph.input[0].type) == dims
    [actual] = run(result, {"image": PIXELS if option else PIXELS.transpose(0, 2, 3, 1)})
    np.testing.assert_array_equal(actual, np.float16(NORMALISED.transpose(0, 2, 3, 1)), strict=True)


def test_free_channels_are_found_by_their_reader():
    result = transform(convolving("N, ?, ?, ?"), [TakePixels(mean=[0.1, 0.2, 0.3], std=0.5, channels_last=True)])
    assert protos.dims(result.model.graph.input[0].type) == ["N", None, None, 3]


def test_feeds_of_the_original_serve_later_passes():
    passes = f"take-pixels:{IMAGENET}:channels-last=true,optimize,int8"
    result = transform(convolving(), passes, inputs={"image": NORMALISED})
    assert result.report.quality.feeds == "given"
    assert not any("No picture gives" in note for note in result.report.steps[0].notes)
    [actual] = run(result.model, {"image": PIXELS.transpose(0, 2, 3, 1)})
    np.testing.assert_allclose(actual, run(convolving(), {"image": NORMALISED})[0], atol=0.6)


def test_pixels_as_feeds_are_an_error_unless_the_original_takes_them():
    with pytest.raises(InputError, match=r"holds pixels, up to 255.* at most 2.64. Feeds are for the original"):
        transform(convolving(), f"take-pixels:{IMAGENET},int8", inputs={"image": PIXELS})
    assert transform(convolving(), "take-pixels:divide-by=1", inputs={"image": PIXELS}).report.verdict == "verified"


def test_a_feed_that_suits_only_the_result_is_told_so():
    with pytest.raises(RefusedError, match="even where the result takes others"):
        transform(convolving(), "take-pixels:channels-last=true", inputs={"image": PIXELS.transpose(0, 2, 3, 1)})


def test_feeds_that_contradict_the_options_are_noted():
    [step] = transform(copying(), "take-pixels", inputs={"image": NORMALISED}).report.steps
    assert any("check mean, std and divide-by" in note for note in step.notes)


@pytest.mark.parametrize(
    ("original", "options", "error", "says"),
    [
        (copying(), ":std=0", InputError, "std must be finite and above 0"),
        (copying(), ":mean=nan", InputError, "mean must be finite"),
        (copying(), ":mean=0.4,0.5,0.6", InputError, r"mean=1\+2\+3"),
        (copying(), ":mean=0.1+0.2", InputError, "mean is for 2 channels.* has 3"),
        (copying(), ":mean=0.1+0.2+0.3:std=1+1", InputError, "mean has 3 values, but std has 2"),
        (copying(), ":mean=123:std=0.2", InputError, "add divide-by"),
        (copying(), ":input=imag", InputError, "Did you mean 'image'"),
        (copying(), ":bgr=true:channel-axis=4", InputError, "no axis 4"),
        (copying("N, 1, 8, 8"), ":bgr=true", InputError, "bgr is for 3 channels"),
        (copying("N, 3, 8, 3"), ":bgr=true", RefusedError, "channel-axis=N"),
        (copying("1, 80, 3000"), "", RefusedError, "is a float picture"),
        (copying(dtype="uint8"), ":input=image", RefusedError, "not floats"),
    ],
)
def test_errors(original, options, error, says):
    with pytest.raises(error, match=says):
        transform(original, f"take-pixels{options}", verify=False)


def test_a_wrong_conversion_is_caught():
    def faulty(model):
        promise = TakePixels(mean=0.01).apply(model, Log())
        swap_op("Sub", "Add").function(model)
        return promise

    with pytest.raises(MismatchError, match="output 'y' differs"):
        transform(convolving(), Edit(faulty))
