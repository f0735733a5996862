import pytest
from builders import floats, model

from onnx_gpt2_tools import InputError, RefusedError, protos, transform


def concatenation():
    text = """(float[s0, s1] a, float[s0, s10] b) => (float[s0, ?] y) <float[s0, batch] t>
        { t = Concat<axis=1>(a, b) y = Neg(t) }"""
    proto = model(text)
    proto.graph.output[0].type.tensor_type.shape.dim[1].dim_param = "s1 + s10"
    return proto


def dims(proto):
    return {info.name: protos.dims(info.type) for info in protos.declarations(proto.graph)}


def test_names_change_everywhere_and_an_inner_namesake_gives_way():
    result = transform(concatenation(), "rename-dims:s0=batch:s1=past:b.1=new").model
    assert dims(result) == {
        "a": ["batch", "past"],
        "b": ["batch", "new"],
        "y": ["batch", "past + s10"],
        "t": ["batch", "batch_1"],
    }


def test_two_names_swap_and_later_passes_go_by_the_new_ones():
    feed = {"a": floats(2, 3), "b": floats(2, 4)}
    result = transform(concatenation(), "rename-dims:s0=s1:s1=s0,static-shapes:s1=2", inputs=feed).model
    assert dims(result)["a"] == [2, "s0"]


def test_dims_share_a_name_only_if_nothing_shows_them_to_differ():
    assert dims(transform(concatenation(), "rename-dims:s10=s1").model)["b"] == ["s0", "s1"]
    with pytest.raises(RefusedError, match="axis 1 of 'a' is 3 and axis 1 of 'b' is 4"):
        transform(concatenation(), "rename-dims:s10=s1", inputs={"a": floats(2, 3), "b": floats(2, 4)})
    with pytest.raises(RefusedError, match=r"of 'y' is .* cannot have one name"):
        transform(concatenation(), "rename-dims:y.1=s1")


@pytest.mark.parametrize(
    ("options", "says"),
    [("", "OLD=NEW"), (":N=", "OLD=NEW"), (":N=3", "static-shapes:N=3"), (":M=b", "names are N"), (":x.1=b", "fixed")],
)
def test_errors(options, says):
    with pytest.raises(InputError, match=says):
        transform(model("(float[N, 2] x) => (float[N, 2] y) { y = Neg(x) }"), f"rename-dims{options}", verify=False)
