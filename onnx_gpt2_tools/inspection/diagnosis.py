"""The faults that `transform` can mend, and those it cannot."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import onnx

from .. import protos
from ..protos.inference import contradictions
from ..protos.random_ops import DropoutSettings
from ..runtime.session import Runtime
from ..signature.mask_dims import mended_dims
from ..signature.names import suggests_mask
from ..signature.roles import Role, describe_inputs, find_mask, token_input, with_role
from ..storage.bits import same_bits
from ..storage.snapshot import Snapshot
from ..text import byte_size, listing
from ..verification.randomness import inventory
from .architecture import embedding_tables, has_attention

_SAMPLED_ROWS = 32
_PICTURE_RANK = 4  # batch, channels, height and width


@dataclass(frozen=True)
class Finding:
    kind: str
    text: str
    passes: tuple[str, ...] = ()


def diagnose(stored: Snapshot, damage: list[str]) -> tuple[Snapshot, list[Finding]]:
    """The model, sorted if it can be, and the findings."""
    findings = [Finding("damaged", text) for text in damage[:3]]
    try:
        snapshot = stored.sorted()
    except ValueError as error:
        return stored, [*findings, Finding("damaged", f"It cannot run: {error}.")]
    if snapshot is not stored:
        findings.append(Finding("unsorted", "The nodes are not in topological order.", ("cleanup",)))
    checks = [_operators, _mask, _dead_weight, _declared_shapes]
    for check in checks + ([] if damage else [_training_dropout, _duplicated_head]):
        try:
            findings += list(check(snapshot))
        except (ValueError, IndexError, TypeError) as error:
            findings.append(Finding("damaged", f"Part of the graph is malformed, and was not examined: {error}"))
    return snapshot, findings


def limitations(model: onnx.ModelProto) -> Iterator[Finding]:
    """What is no fault, but may be had without a new export. Only a trial of the pass can tell."""
    try:
        inputs = [port for port in describe_inputs(model) if port.dims]
    except (ValueError, IndexError, TypeError):
        return
    main = token_input(inputs) or next((port for port in inputs if len(port.sizes) > 1), None)
    if main and (size := main.sizes[0]):
        yield Finding("fixed-batch", f"It takes only a batch of {size:,}, and could take any.", ("dynamic-batch",))
    if main and main.role is Role.TOKENS and (length := main.sizes[1]) and length > 1:
        yield Finding("fixed-length", f"It takes only {length:,} tokens, and could take fewer.", ("dynamic-length",))
    if main and len(main.sizes) == _PICTURE_RANK and all(main.sizes[1:]):
        yield Finding("fixed-size", "It takes only one size of picture, and could take others.", ("dynamic-size",))
    if has_attention(model) and not with_role(inputs, Role.CACHE):
        yield Finding("no-cache", "It reads the whole text for each new token, and could keep a cache.", ("add-cache",))
    if has_attention(model) and find_mask(inputs) and not with_role(inputs, Role.CACHE):
        yield Finding("padded-work", "Its layers work on padded tokens too, and could skip them.", ("skip-padding",))


def _operators(snapshot: Snapshot) -> Iterator[Finding]:
    model = snapshot.proto
    counts = Counter(str(node.op_type) for node in protos.nodes(model) if node.domain in protos.DEFAULT_DOMAINS)
    if count := counts["TrainableDropout"]:
        yield Finding("legacy-op", f"{count} x TrainableDropout, which no current runtime loads.", ("dropout",))
    if protos.opset(model) < 17 and (count := counts["LayerNormalization"]):
        yield Finding(
            "legacy-op", f"{count} x LayerNormalization below opset 17, which onnx's checker rejects.", ("opset17",)
        )
    if custom := _custom_ops(model):
        text = f"Neither standard ops nor ONNX Runtime's: {listing(custom)}. They may need --custom-ops."
        yield Finding("unknown-op", text)


def _custom_ops(model: onnx.ModelProto) -> list[str]:
    kinds = {(_domain(node.domain), str(node.op_type)) for node in protos.nodes(model)}
    kinds -= {(_domain(function.domain), function.name) for function in model.functions}
    kinds = {(domain, name) for domain, name in kinds if not onnx.defs.has(name, domain)} - {("", "TrainableDropout")}
    if kinds:
        with Runtime() as runtime:
            kinds -= runtime.known_ops()
    return sorted(f"{domain}.{name}" if domain else name for domain, name in kinds)


def _domain(name: str) -> str:
    return "" if name in protos.DEFAULT_DOMAINS else str(name)


def _training_dropout(snapshot: Snapshot) -> Iterator[Finding]:
    if count := sum(isinstance(op, DropoutSettings) and not op.switchable for op in inventory(snapshot).elements()):
        text = f"{count} x dropout in training mode, so outputs are random. To keep training, leave out strip-dropout."
        yield Finding("training-dropout", text, ("strip-dropout",))


def _mask(snapshot: Snapshot) -> Iterator[Finding]:
    if not any(suggests_mask(info.name) for info in snapshot.proto.graph.input):
        return
    inputs = describe_inputs(snapshot.proto)
    mask = find_mask(inputs)
    if mask is None or not mask.dims or not 2 <= len(mask.dims) <= 4 or not (wanted := mended_dims(mask, inputs)):
        return
    wrong = [old for old, new in zip(mask.dims, wanted[mask.name]) if old != new and old is not None]
    if wrong:
        kind = "pinned" if isinstance(wrong[0], int) else "mislabelled"
        was, should = (f"[{', '.join(str(dim or '?') for dim in dims)}]" for dims in (mask.dims, wanted[mask.name]))
        yield Finding(
            f"{kind}-mask", f"The mask {mask.name!r} is {kind}: {was} instead of {should}.", ("attention-mask",)
        )


def _duplicated_head(snapshot: Snapshot) -> Iterator[Finding]:
    model = snapshot.proto
    defaults = {info.name for info in protos.feedable_inputs(model)}
    fixed = {name: tensor for name, tensor in protos.constants(model).items() if name not in defaults}
    for name, table in embedding_tables(protos.nodes(model), fixed).items():
        if np.prod(table.dims) < 256:
            continue
        rows = slice(None, None, max(1, table.dims[0] // _SAMPLED_ROWS))
        for other, copy in fixed.items():
            if other == name or copy.data_type != table.data_type or sorted(copy.dims) != sorted(table.dims):
                continue
            views = (view for view in (snapshot.array(copy), snapshot.array(copy).T) if list(view.shape) == table.dims)
            whole = snapshot.array(table)
            if any(same_bits(view[rows], whole[rows]) and same_bits(view, whole) for view in views):
                size = byte_size(protos.byte_count(copy))
                yield Finding("duplicated-head", f"{other!r} ({size}) is a copy of the table {name!r}.", ("cleanup",))


def _dead_weight(snapshot: Snapshot) -> Iterator[Finding]:
    graph = snapshot.proto.graph
    needed = {info.name for info in (*graph.output, *protos.feedable_inputs(snapshot.proto))}
    needed.update(entry.value for note in graph.quantization_annotation for entry in note.quant_parameter_tensor_names)
    dead_nodes = 0
    for node in reversed(graph.node):
        if needed.isdisjoint(node.output):
            dead_nodes += 1
        else:
            needed.update(protos.reads(node))
    dead = [protos.byte_count(tensor) for tensor in graph.initializer if tensor.name not in needed]
    if dead or dead_nodes:
        text = f"Unused by any output: nodes {dead_nodes}, initializers {len(dead)} ({byte_size(sum(dead))})."
        yield Finding("dead-weight", text, ("cleanup",))


def _declared_shapes(snapshot: Snapshot) -> Iterator[Finding]:
    if wrong := contradictions(snapshot.proto):
        info, inferred = wrong[0]
        text = f"{info.name!r} is declared {protos.describe_type(info.type)}, but is {protos.describe_type(inferred)}."
        more = f" {len(wrong) - 1} more declared shapes are wrong." if wrong[1:] else ""
        yield Finding("wrong-shapes", text + more, ("repair-shapes",))
