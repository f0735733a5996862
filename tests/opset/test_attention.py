import numpy as np
import pytest
from builders import floats, run
from opset.support import model, ops, same

from onnx_gpt2_tools import transform

LOWEST = np.finfo(np.float32).min


def attention(opset, flat, groups=2, mask="", past=False, valid=False, scores=False, **attributes):
    def shape(heads, length, size):
        return f"float[B,{length},{heads * size}]" if flat else f"float[B,{heads},{length},{size}]"

    inputs = [f"{shape(4, 'T', 3)} q", f"{shape(groups, 'K', 3)} k", f"{shape(groups, 'K', 5)} v"]
    inputs += [f"{mask}[B,1,T,S] mask"] * bool(mask) + ["int64[B] valid"] * valid
    inputs += [f"float[B,{groups},P,3] pk", f"float[B,{groups},P,5] pv"] * past
    outputs = {"y": shape(4, "T", 5), "nk": "float[?,?,?,?]" * past, "nv": "float[?,?,?,?]" * past}
    outputs["scores"] = "float[?,?,?,?]" * scores
    attributes |= {"q_num_heads": 4, "kv_num_heads": groups} if flat else {}
    arguments = ["q", "k", "v", "mask" * bool(mask), "pk" * past, "pv" * past, "valid" * valid]
    settings = ", ".join(f"{key}={value}" for key, value in ({"is_causal": 0} | attributes).items())
    source = model(
        opset,
        f"""({", ".join(inputs)}) => ({", ".join(f"{kind} {name}" for name, kind in outputs.items() if kind)})
        {{ y = Attention<{settings}>(q) }}""",
    )
    for slots, names in (
        (source.graph.node[0].input, arguments),
        (source.graph.node[0].output, [name * bool(kind) for name, kind in outputs.items()]),
    ):
        slots[:] = " ".join(names).rstrip().split(" ")
    return source


def sizes(rng, past):
    batch, queries, cached = rng.integers(1, 4), rng.integers(1, 5), rng.integers(0, 4) * past
    return {"B": batch, "T": queries, "K": queries, "P": cached, "S": cached + queries}


@pytest.mark.parametrize("seed", range(60))
def test_random_attention_is_expanded_exactly(seed):
    rng = np.random.default_rng(seed)
    opset, past = int(rng.choice([23, 24, 25])), bool(rng.integers(2))
    options = {"is_causal": rng.integers(2), "mask": str(rng.choice(["", "bool", "float"])), "past": past}
    options |= {"softcap": 1.5} if seed % 4 == 0 else {}
    options |= {"scale": 0.3} if seed % 3 == 0 else {}
    options |= {"scores": True, "qk_matmul_output_mode": seed // 5 % 4} if seed % 5 == 0 else {}
    options |= {"left_window_size": 1} if opset == 25 and seed % 2 else {}
    source = attention(opset, flat=rng.integers(2), groups=rng.choice([1, 2, 4]), **options)
    for target in sorted({11, 18, opset - 1}):
        same(source, target, sizes(rng, past), sizes(rng, past))


@pytest.mark.parametrize("causal", [0, 1])
@pytest.mark.parametrize(("opset", "target"), [(23, 13), (23, 25), (25, 23), (24, 23)])
def test_rows_that_see_no_key(causal, opset, target):
    mask = [[[[LOWEST, LOWEST, LOWEST], [-np.inf, -np.inf, -np.inf], [0, LOWEST, -np.inf]]]]
    same(attention(opset, True, mask="float", is_causal=causal), target, {"B": 1, "T": 3, "K": 3, "mask": mask})


@pytest.mark.parametrize("causal", [0, 1])
def test_a_cache_kept_outside(causal):
    same(attention(24, False, valid=True, is_causal=causal), 13, {"B": 2, "T": 2, "K": 5, "valid": [3, 5]})


def test_a_short_mask_hides_the_last_keys():
    same(attention(25, False, mask="bool"), 13, {"K": 5, "S": 3})


def test_attention_stays_where_the_target_has_it():
    assert ops(same(attention(25, True, is_causal=1), 23, {"T": 3, "K": 3})) == ["Attention"]


def test_layers_share_one_mask():
    layers = "".join(
        f"x{n + 1} = Attention<q_num_heads=2, kv_num_heads=2, is_causal=1>(x{n}, x{n}, x{n}, mask) " for n in range(3)
    )
    source = model(23, f"(float[B,T,8] x0, bool[T,T] mask) => (float[B,T,8] x3) {{ {layers} }}")
    assert ops(same(source, 13)).count("Range") == 2


def test_from_25_a_nan_in_the_mask_counts_even_where_it_is_out_of_sight():
    source = attention(25, flat=False, mask="float", is_causal=1)
    mask = np.zeros((1, 1, 3, 3), np.float32)
    mask[0, 0, 0, 2] = np.nan
    feed = {"q": floats(1, 4, 3, 3), "k": floats(1, 2, 3, 3), "v": floats(1, 2, 3, 5), "mask": mask}
    [y] = run(transform(source, "opset19", verify=False).model, feed)
    assert np.isnan(y[0, :, 0]).all() and np.isfinite(y[0, :, 1:]).all()
