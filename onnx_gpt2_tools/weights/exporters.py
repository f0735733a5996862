"""What PyTorch's two exporters leave in a graph about the weights that they renamed, transposed, folded or shared."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import onnx

from .. import protos

_FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
_SCOPES = "pkg.torch.onnx.name_scopes"  # the modules that a node lies in, and then its own name
_CLASSES = "pkg.torch.onnx.class_hierarchy"  # likewise their classes, and then its op
_PLAIN_LINEAR = ["torch.nn.modules.linear.Linear", "aten.linear.default"]
_PLAIN_NORMS = ("torch.nn.modules.normalization.LayerNorm", "torch.nn.modules.normalization.RMSNorm")
_TORCHSCRIPT_NAME = re.compile(r"onnx::\w+_\d+")
_EXPORT_NAME = re.compile(r"val_\d+")

Described = onnx.NodeProto | onnx.ValueInfoProto


def is_folded_by_torchscript(name: str) -> bool:
    """That exporter keeps plain constants in nodes, so an initializer with such a name was made from a weight."""
    return bool(_TORCHSCRIPT_NAME.fullmatch(name))


class Provenance:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model = model

    @cached_property
    def _readers(self) -> dict[str, list[onnx.NodeProto]]:
        readers = defaultdict(list)
        for node in protos.nodes(self._model):
            for name in node.input:
                readers[name].append(node)
        return readers

    @cached_property
    def folded_from(self) -> dict[str, list[str]]:
        """For each constant that torch.export's optimiser worked out, the names of what went into it."""
        infos = (info for graph in protos.graphs(self._model) for info in graph.value_info)
        return {info.name: sources for info in infos if (sources := _listed(info, _FOLDED_FROM))}

    @cached_property
    def aliases(self) -> dict[str, str]:
        """Both exporters store equal weights once. For each name that lost its tensor, the one that it shares."""
        graph = self._model.graph
        stored = {tensor.name for tensor in graph.initializer}
        taken = stored | {info.name for info in graph.output}
        found: dict[str, str] = {}
        for node in graph.node:
            if node.op_type == "Identity":  # by which TorchScript keeps the name
                pairs = list(zip(node.output, node.input))
            else:
                pairs = [pair for pair in zip(_norm_weights(node), node.input[1:]) if not self.is_anonymous(pair[1])]
            found |= {alias: kept for alias, kept in pairs if kept in stored and alias not in taken}
        return found

    def unshare(self, alias: str) -> None:
        """Edit the model, so that `alias` has an initializer of its own, as yet with the values that it shared."""
        graph = self._model.graph
        kept = next(tensor for tensor in graph.initializer if tensor.name == self.aliases[alias])
        graph.initializer.append(kept)
        graph.initializer[-1].name = alias
        for place, node in reversed(list(enumerate(graph.node))):
            if node.output[:] == [alias]:
                del graph.node[place]
            elif alias in (own := _norm_weights(node)):
                node.input[1 + own.index(alias)] = alias

    def may_be_a_constant_too(self, name: str) -> bool:
        """torch.export's optimiser also merges a weight with any constant that equals it, and leaves no record."""
        readers = [node for node in self._readers[name] if _listed(node, _CLASSES)]
        return len(readers) > 1 and not all(map(_norm_weights, readers))

    def is_anonymous(self, name: str) -> bool:
        return is_folded_by_torchscript(name) or bool(_EXPORT_NAME.fullmatch(name)) or name in self.folded_from

    def linear_weights(self, name: str) -> set[str]:
        """The weights of the layers that multiply by this tensor, which is then likely their transpose."""
        readers = [node for node in self._readers[name] if node.op_type != "Identity"]
        if not all(node.op_type == "MatMul" and node.input[0] != name for node in readers):
            return set()
        return {f"{_scope(node)}.weight".lstrip(".") for node in readers}

    def is_surely_transposed(self, name: str) -> bool:
        """Any other layer than `nn.Linear` may have scaled or masked its weight too, and the exporter folded that."""
        is_plain = (_listed(node, _CLASSES)[-2:] == _PLAIN_LINEAR for node in self._readers[name])
        return len(self.folded_from.get(name, ())) == 1 and all(is_plain)

    def holds_batch_norm(self, name: str) -> bool:
        """torch.export's optimiser folds a BatchNorm into the layer before it, whose weights keep their names."""
        layers = (node for node in self._readers[name] if node.op_type in ("Conv", "ConvTranspose", "Gemm"))
        return any("batch_norm" in op for node in layers for op in _listed(node, _CLASSES)[-1:])


def _norm_weights(node: onnx.NodeProto) -> list[str]:
    """The names that a plain norm of torch.export's has for its inputs after the first. Empty for any other node."""
    if node.op_type not in ("LayerNormalization", "RMSNormalization"):
        return []
    is_plain = any(name in _PLAIN_NORMS for name in _listed(node, _CLASSES)[-2:])
    return [f"{_scope(node)}.{part}".lstrip(".") for part in ("weight", "bias")] if is_plain else []


def _listed(holder: Described, key: str) -> list[str]:
    """The names in a metadata entry that is written as a Python list."""
    entries = (entry.value for entry in holder.metadata_props if entry.key == key)
    return re.findall(r"'([^']*)'", next(entries, ""))


def _scope(node: onnx.NodeProto) -> str:
    """The path of the module that a node lies in."""
    scopes = _listed(node, _SCOPES)
    return scopes[-2] if len(scopes) > 1 else _torchscript_scope(node.name.split("/")[1:-1])


def _torchscript_scope(parts: Iterable[str]) -> str:
    """The first item of the Sequential `net` is `/net/net.0/`."""
    path: list[str] = []
    for part in parts:
        repeats_its_parent = bool(path) and part.startswith(f"{path[-1]}.")
        path = [*path[:-1], part] if repeats_its_parent else [*path, part]
    return ".".join(path)
