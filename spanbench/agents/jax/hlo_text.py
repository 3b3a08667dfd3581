"""Find the type, layer and cost of each instruction in a compiled XLA program."""

import itertools
import re

from spanbench.agents.jax.hlo_costs import INSTRUCTION, instruction_costs
from spanbench.agents.operator_costs import Cost, cost_attributes
from spanbench.tracer.operators import scopes_of
from spanbench.tracer.recording import HAS_BODY, Attributes

_PRODUCTS = ("convolution", "dot")
_WITH_BODY = ("while", "conditional", "call")

Description = tuple[str, tuple[str, ...], Attributes]
"""An instruction's type, scopes and attributes."""
_Origin = list[str]
"""An instruction's scopes, outermost first, and then its JAX primitive. It is empty if unknown."""


def describe_instructions(hlo: str) -> dict[str, Description]:
    """Describe each instruction in the text of an HLO module, by the instruction's name.

    XLA names a fusion after its last member, but a fusion that ends in a pooling can hold a whole
    stage's convolutions. So a fusion that holds matrix products or convolutions is assigned to the
    innermost layer that contains all of them.
    """
    found: dict[str, re.Match[str]] = {}
    origins: dict[str, _Origin] = {}
    last_in: dict[str, _Origin] = {}
    first_in: dict[str, _Origin] = {}
    products_in: dict[str, list[_Origin]] = {}
    computation = ""
    for line in hlo.splitlines():
        if line.endswith("{"):
            computation = line.split()[0]
        elif instruction := INSTRUCTION.match(line):
            called = callee[1] if (callee := re.search(r"calls=([^\s,]+)", line)) else ""
            if named := re.search(r'op_name="([^"]*/[^"]*)"', line):
                last_in[computation] = named[1].split("/")
                if instruction["code"] != "broadcast":
                    first_in.setdefault(computation, last_in[computation])
                if instruction["code"] in _PRODUCTS:
                    products_in.setdefault(computation, []).append(last_in[computation])
            origin = last_in[computation] if named else last_in.get(called, [])
            if products := products_in.get(called):
                origin = _common_origin(products)
            found[instruction["name"]], origins[instruction["name"]] = instruction, origin
            # A product that the compiler rewrote has no origin, so it takes that of its consumer.
            for operand in re.findall(r"[\w.\-]+", instruction["operands"]) if origin else ():
                if (
                    operand in found
                    and not origins[operand]
                    and found[operand]["code"] in _PRODUCTS
                ):
                    origins[operand] = [*first_in.get(called, origin)[:-1], found[operand]["code"]]
    costs = instruction_costs(hlo)
    return {name: _describe(found[name], origin, costs[name]) for name, origin in origins.items()}


def _common_origin(origins: list[_Origin]) -> _Origin:
    levels = zip(*(origin[:-1] for origin in origins), strict=False)
    scopes = [names[0] for names in itertools.takewhile(lambda n: len(set(n)) == 1, levels)]
    return [*scopes, origins[0][-1]]


def _describe(instruction: re.Match[str], origin: _Origin, cost: Cost | None) -> Description:
    *scopes, kind = origin or [instruction["code"]]
    shapes = re.findall(r"\[([\d,]*)\]", instruction["result"])
    attributes: Attributes = (
        ("op.type", kind),
        ("op.node", instruction["name"]),
        ("op.output_shapes", ", ".join(s.replace(",", "x") or "scalar" for s in shapes)),
        *cost_attributes(cost),
    )
    if instruction["code"] in _WITH_BODY:
        attributes += (HAS_BODY,)
    return kind, scopes_of(scopes), attributes
