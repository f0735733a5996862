"""Decides what feeds each input of the second model, and what everything is called in the joined one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ...adapters import bridge
from ...errors import InputError
from ...graph.values import describe_type
from ...promise import Ends, InTurn
from ...rewriting.base import Log
from ...signature.roles import describe_inputs, token_input
from ...text import listing, suggestion, unused_name
from . import Part

Connect = Mapping[str, str] | str | Iterable[str | tuple[str, str]]
Links = dict[str, str]  # an input of the second model -> the output of the first that feeds it, or its input


def read_links(connect: Connect) -> Links:
    """From OUTPUT=INPUT texts, pairs or a dict. One output may feed several inputs."""
    items = connect.items() if isinstance(connect, Mapping) else [connect] if isinstance(connect, str) else connect
    links: Links = {}
    for item in items:
        pair = item.split("=", 1) if isinstance(item, str) else item
        if not (
            isinstance(pair, list | tuple) and len(pair) == 2 and all(isinstance(end, str) and end for end in pair)
        ):
            raise InputError(f"--connect takes OUTPUT=INPUT, an output of A and an input of B, not {item!r}.")
        output, input_ = pair
        if links.setdefault(input_, output) != output:
            raise InputError(f"--connect feeds {input_!r} twice: from {links[input_]!r} and from {output!r}.")
    return links


class _Names:
    """A model's interface."""

    def __init__(self, part: Part) -> None:
        graph = part.model.graph
        self.inputs = [str(value.name) for value in graph.inputs]
        self.required = [str(value.name) for value in graph.inputs if not value.is_initializer()]
        self.outputs = list(dict.fromkeys(str(value.name) for value in graph.outputs))


def wire(first: Part, second: Part, asked: Links, log: Log) -> InTurn:
    """Where two ends want one name, it goes to a required input, else to an output of the second model."""
    a = _Names(first)
    b = _Names(second)
    links = _links(first, second, asked)
    shared = [name for name in b.required if name in a.required and name not in links]
    if shared and _each_has_a_text(first, second, shared):
        log.note(
            f"Each model embeds a text of its own, as an encoder and a decoder do, so they do not share "
            f"{listing(map(repr, shared))}. To share one, add --connect NAME=NAME."
        )
        shared = []
    own = [name for name in b.inputs if name not in links and name not in shared]
    kept = [name for name in a.outputs if name not in links.values()]
    taken = {*a.required, *(name for name in own if name in b.required)}

    def joined_name(name: str, what: str, part: Part) -> str:
        new = unused_name(name, taken)
        if new != name:
            log.note(f"The {what} {name!r} of {part.label} is now {new!r}, since its name is taken.")
        return new

    a_inputs = {name: name for name in a.required}
    b_inputs = {name: name for name in b.required if name not in links}
    b_inputs |= {name: joined_name(name, "input", second) for name in own if name in b.required and name in a.required}
    # An input that a model hands on as an output is one value, and keeps its one name.
    b_outputs = {name: b_inputs.get(name) or joined_name(name, "output", second) for name in b.outputs}
    a_outputs = {name: a_inputs.get(name) or joined_name(name, "output", first) for name in kept}
    a_inputs |= {name: joined_name(name, "input", first) for name in a.inputs if name not in a_inputs}
    b_inputs |= {name: joined_name(name, "input", second) for name in own if name not in b_inputs}
    for input_, output in links.items():
        if output in a.outputs and output not in a_outputs:
            a_outputs[output] = a_inputs.get(output) or unused_name(output, taken)
        b_inputs[input_] = (a_inputs | a_outputs)[output]
        log.changed(f"{output} feeds {input_}")

    unfed = [b_inputs[name] for name in own if name in b.required]
    for names, fate in (
        (shared, "Fed once, to both models: {}. If one means two things, first rename it in one of them."),
        (unfed, "New inputs, since nothing feeds them: {}."),
        (kept, "Further outputs, since they feed nothing: {}."),
    ):
        if names:
            log.note(fate.format(listing(map(repr, names))))
    return InTurn(
        Ends(a_inputs, a_outputs),
        Ends(b_inputs, b_outputs),
        inputs=(*(a_inputs[name] for name in a.inputs), *(b_inputs[name] for name in own)),
        outputs=tuple(dict.fromkeys([*b_outputs.values(), *(a_outputs[name] for name in kept)])),
    )


def _each_has_a_text(first: Part, second: Part, names: list[str]) -> bool:
    """Whether both models take their text by one of these names, and look it up in a table."""

    def embedded_text(part: Part) -> str | None:
        text = token_input(describe_inputs(bridge.from_ir(part.model).proto))
        return text.name if text and text.limit else None

    theirs = embedded_text(second)
    return theirs in names and theirs == embedded_text(first)


def _links(first: Part, second: Part, asked: Links) -> Links:
    """Those that are asked for, and those of equal names. If no output is among them, the only possible pair."""
    a = _Names(first)
    b = _Names(second)
    for input_, output in asked.items():
        if output not in a.outputs and output not in a.required:
            raise _not_found(first, "output", output, a.outputs)
        if input_ not in b.inputs:
            raise _not_found(second, "input", input_, b.inputs)
    links = {name: name for name in b.inputs if name in a.outputs} | asked
    if any(source in a.outputs for source in links.values()):
        return links
    open_inputs = [name for name in b.required if name not in links]
    if len(open_inputs) > 1:
        open_inputs = [name for name in open_inputs if name not in a.required]
    if len(a.outputs) == 1 and len(open_inputs) == 1:
        return links | {open_inputs[0]: a.outputs[0]}
    outputs = (f"{value.name}: {describe_type(value)}" for value in first.model.graph.outputs)
    inputs = (
        f"{value.name}: {describe_type(value)}" for value in second.model.graph.inputs if value.name in b.required
    )
    raise InputError(
        "Nothing shows which output feeds which input. Say so with --connect OUTPUT=INPUT.\n"
        f"  {first.label} gives {listing(outputs, 12) or 'nothing'}\n"
        f"  {second.label} takes {listing(inputs, 12) or 'nothing'}"
    )


def _not_found(part: Part, what: str, name: str, known: list[str]) -> InputError:
    return InputError(
        f"--connect: {part.label} has no {what} {name!r}, only {listing(known)}.{suggestion(name, known)}"
    )
