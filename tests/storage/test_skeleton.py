"""A proto in memory is taken in without a second copy of its weights, and loses nothing on the way."""

import onnx
import pytest
from builders import floats, model

from onnx_gpt2_tools import InputError
from onnx_gpt2_tools.storage.reading import adopt
from onnx_gpt2_tools.storage.skeleton import skeleton_of

UNKNOWN_FIELD = b"\xf8\x07\x01"


def described():
    proto = model(
        "(float[b, 40] x) => (float[b, 40] y) { p = MatMul(x, w) y = Add(p, c) }", w=floats(40, 40), c=floats(40)
    )
    for part in (proto, proto.graph, proto.graph.initializer[0]):
        part.doc_string = "kept"
        part.metadata_props.add(key="a", value="b")
    return proto


def test_the_weights_go_straight_to_the_file():
    copy, file = skeleton_of(described(), "here")
    assert copy.ByteSize() < 1000
    assert file.data[:] == floats(40, 40).tobytes()


@pytest.mark.parametrize("part", [lambda m: m, lambda m: m.graph, lambda m: m.graph.initializer[0]])
@pytest.mark.parametrize("addition", ["nothing", "an unknown field", "no UTF-8"])
def test_nothing_is_lost(part, addition):
    proto = described()
    doc_string_tag = bytes([part(proto).DESCRIPTOR.fields_by_name["doc_string"].number << 3 | 2])
    added = {"nothing": b"", "an unknown field": UNKNOWN_FIELD, "no UTF-8": doc_string_tag + b"\x01\xff"}
    part(proto).MergeFromString(added[addition])
    before = proto.SerializeToString()
    assert adopt(proto).to_proto().SerializeToString() == before == proto.SerializeToString()


def test_a_weight_that_is_cut_short():
    proto = described()
    proto.graph.initializer[0].raw_data = bytes(5000)
    with pytest.raises(InputError, match="6,400 bytes, but holds 5,000"):
        adopt(proto)
    proto.graph.initializer[0].raw_data = b""
    with pytest.raises(InputError, match="holds 0"):
        adopt(onnx.ModelProto.FromString(proto.SerializeToString()))
