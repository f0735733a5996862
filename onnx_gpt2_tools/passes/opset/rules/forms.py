"""Rules for changes of form that many operators went through."""

from __future__ import annotations

from ....rewriting.driver import RuleFunction
from ....rewriting.site import Site, require


def to_inputs(*names: str) -> RuleFunction:
    """Attributes became inputs. An empty list meant the same as none."""

    def rule(s: Site) -> None:
        s.set_inputs(s.x, *(s.pop(name) or None for name in names))

    return rule


def sets(**attributes: object) -> RuleFunction:
    """What the older version always did has to be asked for."""
    return lambda s: s.set(**attributes)


def renamed(op_type: str) -> RuleFunction:
    def rule(s: Site) -> None:
        s.node.op_type = op_type

    return rule


def respelt(name: str, **spellings: str) -> RuleFunction:
    def rule(s: Site) -> None:
        if name in s.node.attributes and s.attribute(name) in spellings:
            s.set(**{name: spellings[s.attribute(name)]})

    return rule


def lacks(name: str, *values: str) -> RuleFunction:
    """The older version does not know these values of an attribute."""
    return lambda s: require(s.attribute(name) not in values, f"older opsets have no {name}={s.attribute(name)}")
