"""Small models written as text, converted, and compared with their originals in ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from builders import skip_unless_installed

from onnx_gpt2_tools import protos
from onnx_gpt2_tools.adapters import bridge
from onnx_gpt2_tools.errors import RefusedError
from onnx_gpt2_tools.passes.opset import Opset
from onnx_gpt2_tools.rewriting.base import Log
from onnx_gpt2_tools.storage import reading

ort.set_default_logger_severity(4)


def model(opset, graph, ir_version=None):
    """`graph` is ONNX text from the signature on, and may be followed by functions of the domain `local`."""
    skip_unless_installed(0 if ir_version else opset)
    imports = [onnx.helper.make_opsetid("", opset)]
    version = ir_version or max(onnx.helper.find_min_ir_version_for(imports), 8 if "local." in graph else 4)
    others = "".join(f', "{domain}": 1' for domain in ("local", "com.microsoft") if f"{domain}." in graph)
    graph = graph.replace("FUNCTION", f'<domain: "local", opset_import: ["": {opset}, "local": 1]>')
    return onnx.parser.parse_model(f'<ir_version: {version}, opset_import: ["": {opset}{others}]> main {graph}')


def converted(source, target, log=None):
    editable = bridge.to_ir(reading.adopt(source))
    Opset(target).apply(editable, log or Log())
    return bridge.from_ir(editable).to_proto()


def refusal(source, target):
    with pytest.raises(RefusedError) as caught:
        converted(source, target)
    return str(caught.value)


def run(source, feed):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return ort.InferenceSession(source.SerializeToString(), options).run(None, feed)


def feed_for(source, seed=0, **given):
    """Random inputs. Keywords give an input its value, or a named dim its size."""
    rng, feed = np.random.default_rng(seed), {}
    for info in protos.required_inputs(source):
        dtype = onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        if info.name in given:
            feed[info.name] = np.asarray(given[info.name], dtype)
            continue
        dims = protos.dims(info.type)
        shape = [dim if isinstance(dim, int) else given.get(dim, 2 + ord(dim[0]) % 4) for dim in dims]
        values = rng.normal(size=shape) if dtype.kind == "f" else rng.integers(-100, 100, shape)
        feed[info.name] = np.asarray(values > 0 if dtype.kind == "b" else values).astype(dtype)
    return feed


def assert_agree(got, wanted):
    if isinstance(wanted, list):
        assert len(got) == len(wanted)
        for pair in zip(got, wanted):
            assert_agree(*pair)
    elif wanted.dtype.kind == "f":
        tolerance = 2e-3 if wanted.dtype == np.float16 else 1e-5
        np.testing.assert_allclose(got, wanted, tolerance, tolerance, strict=True)
    else:
        np.testing.assert_array_equal(got, wanted, strict=True)


def same(source, target, *feeds, reference=run):
    """Convert, and check that the result is valid and agrees with the original on each `feed_for(**feed)`."""
    skip_unless_installed(target)
    result = converted(source, target)
    assert protos.opset(result) == target
    onnx.checker.check_model(result, full_check=True)
    for given in feeds or [{}]:
        feed = feed_for(source, **given)
        assert_agree(run(result, feed), reference(source, feed))
    return result


def by_the_book(source, feed):
    """ONNX's reference implementation, for what ONNX Runtime does not run."""
    from onnx.reference import ReferenceEvaluator

    return ReferenceEvaluator(source).run(None, feed)


def ops(source):
    return [node.op_type for node in protos.nodes(source)]


def listing(source):
    return onnx.printer.to_text(source.graph)
