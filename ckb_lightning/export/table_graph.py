"""A table's encoding as ONNX nodes, so that an export takes the table's own columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.readers.numbers import code_numbers

#: The first version of ONNX's operators that has regular expressions.
_REGEX_OPSET = 20


def take_columns(model: ModelProto, schema: Schema) -> None:
    """Put an input for each field in the place of the model's one input."""
    graph, taken = model.graph, model.graph.input.pop()
    for node in graph.node:  # A column may be called what a value is.
        node.input[:] = [name and _own(name, graph) for name in node.input]
        node.output[:] = [name and _own(name, graph) for name in node.output]
    for value in (*graph.initializer, *graph.value_info):
        value.name = _own(value.name, graph)
    nodes, blocks = _Nodes(code_numbers(schema.reading.get("missing_values"))), []
    for field, name in zip(schema.fields, input_names(schema.fields), strict=True):
        kind = TensorProto.STRING if field.kind == "category" else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        found = (nodes.category if field.kind == "category" else nodes.scalar)(name, field)
        blocks += [nodes("Cast", block, to=TensorProto.FLOAT) for block in found]
    encoded = helper.make_node("Concat", blocks, [_own(taken.name, graph)], axis=1)
    ordered = [*nodes.made, encoded, *graph.node]
    del graph.node[:]
    graph.node.extend(ordered)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    if any(node.op_type == "RegexFullMatch" for node in nodes.made):
        standard = next(opset for opset in model.opset_import if opset.domain == "")
        standard.version = max(standard.version, _REGEX_OPSET)


def encoder_alone(schema: Schema, like: ModelProto) -> ModelProto:
    """Return a model that only encodes a table, in the versions of ONNX that another has."""
    shape: list[str | int] = ["batch", len(schema.columns)]
    names = "inputs", "values"
    given, result = (helper.make_tensor_value_info(x, TensorProto.FLOAT, shape) for x in names)
    identity = helper.make_node("Identity", [given.name], [result.name])
    graph = helper.make_graph([identity], "encoder", [given], [result])
    standard = [opset for opset in like.opset_import if opset.domain == ""]
    model = helper.make_model(graph, ir_version=like.ir_version, opset_imports=standard)
    take_columns(model, schema)
    return model


def input_names(fields: Sequence[Field]) -> list[str]:
    """The columns' own names, unless an output has one."""
    outputs = "", "probabilities", "predictions", "values"
    return [field.name + " (column)" * (field.name in outputs) for field in fields]


def _own(name: str, graph: Any) -> str:
    return name if any(output.name == name for output in graph.output) else f"network/{name}"


class _Nodes:
    """Calling it adds a node, and gives its output's name. Numbers become constants.

    Args:
        missing_codes: The numbers that stand for a missing one.
    """

    def __init__(self, missing_codes: list[float]) -> None:
        self.missing_codes = missing_codes
        self.made: list[Any] = []

    def __call__(self, kind: str, *given: Any, **attributes: Any) -> str:
        inputs = [
            x
            if isinstance(x, str)
            else self("Constant", value=numpy_helper.from_array(np.array(x)))
            for x in given
        ]
        name, domain = f"encoder/{len(self.made)}", "ai.onnx.ml" * (kind == "LabelEncoder")
        self.made.append(helper.make_node(kind, inputs, [name], domain=domain, **attributes))
        return name

    def scalar(self, name: str, field: Field) -> list[str]:
        column = self("Unsqueeze", name, [1])
        missing = self("IsNaN", column)
        for code in self.missing_codes if field.kind == "number" else ():
            missing = self("Or", missing, self("Equal", column, float(code)))
        column = self("Div", column, 86400.0) if field.kind == "date" else column
        value = self("Where", missing, float(field.fill), column)
        blocks = [self("Sub", value, float(field.offset))]
        if field.reach is not None:
            blocks = [self("Min", self("Max", blocks[0], -field.reach), field.reach)]
        for part in field.parts[1:]:
            cycle, wave = part.split()
            days = self("Floor", value) if cycle == "week" else value
            turns = self("Div", days, {"year": 365.2425, "week": 7.0, "day": 1.0}[cycle])
            angle = self("Mul", self("Sub", turns, self("Floor", turns)), 2 * math.pi)
            blocks.append(self(wave.title(), self("Cast", angle, to=TensorProto.FLOAT)))
        return [*blocks, missing] if field.flagged else blocks

    def category(self, name: str, field: Field) -> list[str]:
        """A cell is looked up as it stands, and then in lower case."""
        exact = {category: place for place, category in enumerate(field.categories)}
        in_lower_case = {name: place for name, place in exact.items() if name == name.lower()}
        in_ascii = {name: place for name, place in in_lower_case.items() if name.isascii()}
        # pandas writes the code 3 as 3.0.
        in_ascii |= {f"{x}.0": place for x, place in in_ascii.items() if x.lstrip("-").isdigit()}
        lowered = self("StringNormalizer", name, case_change_action="LOWER", locale="C")
        folded = self._look_up(lowered, in_ascii or in_lower_case or {"": exact.get("", -1)})
        for category, place in in_lower_case.items():
            if not category.isascii():  # The runtime lowers only ASCII letters.
                matches = self("RegexFullMatch", name, pattern=_in_any_case(category))
                folded = self("Where", matches, place, folded)
        as_it_stands = self._look_up(name, exact)
        places = self("Where", self("Less", as_it_stands, 0), folded, as_it_stands)
        return [self("Equal", self("Unsqueeze", places, [1]), np.arange(len(exact)))]

    def _look_up(self, name: str, places: dict[str, int]) -> str:
        keys, values = list(places), list(places.values())
        return self("LabelEncoder", name, keys_strings=keys, values_int64s=values, default_int64=-1)


def _in_any_case(category: str) -> str:
    """Return a pattern in RE2's syntax for the texts that Python lowers to this category."""
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in category)
    dotted_i = r"\x{69}\x{307}"  # Python lowers İ to these two characters.
    return "(?i)" + pattern.replace(dotted_i, rf"(?:{dotted_i}|\x{{130}})")
