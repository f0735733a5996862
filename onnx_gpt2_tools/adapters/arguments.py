"""Which of a function's parameters each input of its export stands for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from inspect import Parameter, Signature
from typing import Any

import onnx

from .. import protos
from ..errors import InputError
from ..text import listing

Argument = str | list[str] | dict[str, str]  # the name of an input, or those of several that go in together
_TRACED_NAME = "pkg.torch.onnx.original_node_name"  # torch.export keeps a parameter's name there if it is renamed
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_NAMED = (*_POSITIONAL, Parameter.KEYWORD_ONLY)


@dataclass
class Arguments:
    positional: list[Argument] = field(default_factory=list)
    keywords: dict[str, Argument] = field(default_factory=dict)
    aliases: dict[str, str] = field(default_factory=dict)  # the function's name for an input -> the export's

    def filled(self, values: Mapping[str, Any]) -> tuple[list[Any], dict[str, Any]]:
        def fill(argument: Argument) -> Any:
            if isinstance(argument, dict):
                return {key: values.get(name) for key, name in argument.items()}
            return [values.get(name) for name in argument] if isinstance(argument, list) else values.get(argument)

        return [fill(each) for each in self.positional], {key: fill(each) for key, each in self.keywords.items()}

    def __str__(self) -> str:
        return listing([*self.positional, *(f"{key}={each}" for key, each in self.keywords.items())], 6)


def ways_to_call(signature: Signature, model: onnx.ModelProto) -> list[Arguments]:
    """The likeliest first. A function of one parameter may also want all the inputs in one dict."""
    traced = {info.name: _traced_name(info) for info in protos.required_inputs(model)}
    parameters = list(signature.parameters.values())
    spread = _spread(parameters, traced)
    ways = [spread] if spread and _suits(spread, signature) else []
    whole = Arguments([{name: name for name in traced}])
    if _suits(whole, signature) and (len(parameters) == 1 or not ways):
        ways.append(whole)
    if not ways:
        raise InputError(
            f"The reference takes ({listing(signature.parameters, 8)}), and the export has the inputs "
            f"{listing(traced, 8) or 'none'}. Give a function that takes just those, and calls it."
        )
    return ways


def _traced_name(info: onnx.ValueInfoProto) -> str:
    """TorchScript's exporter numbers its names, as in `input.1`."""
    metadata = {entry.key: entry.value for entry in info.metadata_props}
    return metadata.get(_TRACED_NAME) or re.sub(r"\.\d+$", "", info.name)


def _spread(parameters: list[Parameter], traced: dict[str, str]) -> Arguments | None:
    """By name where that can be, and the other inputs in their order. None if some find no place."""
    named = [parameter for parameter in parameters if parameter.kind in _NAMED]
    kinds = {parameter.kind for parameter in parameters}
    bound = _by_name([parameter.name for parameter in named], traced)
    taken = {name for argument in bound.values() for name in _inputs_in(argument)}
    left = [name for name in traced if name not in taken]
    for parameter in named:
        can_go_by_order = parameter.kind in _POSITIONAL or parameter.default is Parameter.empty
        if left and parameter.name not in bound and can_go_by_order:
            bound[parameter.name] = left.pop(0)

    arguments = Arguments(aliases={key: name for key, name in bound.items() if isinstance(name, str)})
    for parameter in named:  # by position up to the first gap, since a script or a builtin may take no keywords
        if parameter.kind not in _POSITIONAL or parameter.name not in bound:
            break
        arguments.positional.append(bound.pop(parameter.name))
    arguments.keywords = bound
    if Parameter.VAR_POSITIONAL in kinds:
        arguments.positional += left
    elif Parameter.VAR_KEYWORD in kinds:
        arguments.keywords |= {traced[name]: name for name in left}
    elif left:
        return None
    return arguments


def _by_name(parameters: list[str], traced: dict[str, str]) -> dict[str, Argument]:
    """An input's own name comes first: it is fed by that, so `input_names` in the wrong order are a fault to find."""
    bound: dict[str, Argument] = {name: name for name in traced if name in parameters}
    left = {name: was for name, was in traced.items() if name not in bound}
    for name, was in list(left.items()):
        if was in parameters and was not in bound:
            bound[was] = name
            del left[name]
    for parameter in parameters:  # torch.export calls the items of a list or a dict PARAMETER_KEY
        prefix = f"{parameter}_"
        items = {was.removeprefix(prefix): name for name, was in left.items() if was.startswith(prefix)}
        if len(items) > 1 and parameter not in bound and _has_no_room(parameters, traced):
            bound[parameter] = list(items.values()) if all(map(str.isdecimal, items)) else items
            left = {name: was for name, was in left.items() if name not in items.values()}
    return bound


def _has_no_room(parameters: list[str], traced: dict[str, str]) -> bool:
    """Whether some inputs must go in together. `input_0` and `input_1` may else be two arguments."""
    return len(traced) > len(parameters)


def _inputs_in(argument: Argument) -> list[str]:
    if isinstance(argument, str):
        return [argument]
    return list(argument.values() if isinstance(argument, dict) else argument)


def _suits(arguments: Arguments, signature: Signature) -> bool:
    try:
        signature.bind(*arguments.positional, **arguments.keywords)
    except TypeError:
        return False
    return True
