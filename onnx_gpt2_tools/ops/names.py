"""How ops are named here: `Relu` for a standard op, and `com.microsoft.FastGelu` for one of another domain."""

RUNTIME_DOMAIN = "com.microsoft"  # ONNX Runtime's own ops
ML_DOMAIN = "ai.onnx.ml"  # classical machine learning


def named(op_types: str, domain: str = "") -> frozenset[str]:
    """The full names of these ops, which are set apart by spaces."""
    return frozenset(full_name(op_type, domain) for op_type in op_types.split())


def full_name(op_type: str, domain: str = "") -> str:
    return op_type if domain in ("", "ai.onnx") else f"{domain}.{op_type}"


def bare(names: frozenset[str]) -> frozenset[str]:
    """Without their domains, for code that looks at a node's `op_type` alone."""
    return frozenset(name.rpartition(".")[2] for name in names)
