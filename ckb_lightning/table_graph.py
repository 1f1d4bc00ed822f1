"""A table's encoding as ONNX nodes, so that an export takes the table's own columns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from ckb_lightning.schema import Field


def take_columns(model: ModelProto, fields: Sequence[Field]) -> None:
    """Put an input for each field in the place of the model's one input."""
    graph, taken = model.graph, model.graph.input.pop()
    for node in graph.node:  # A column may be called what a value is.
        node.input[:] = [name and _own(name, graph) for name in node.input]
        node.output[:] = [name and _own(name, graph) for name in node.output]
    for value in (*graph.initializer, *graph.value_info):
        value.name = _own(value.name, graph)
    nodes, blocks = _Nodes(), []
    for field, name in zip(fields, input_names(fields), strict=True):
        kind = TensorProto.STRING if field.kind == "category" else TensorProto.DOUBLE
        graph.input.append(helper.make_tensor_value_info(name, kind, ["batch"]))
        found = (nodes.category if field.kind == "category" else nodes.scalar)(name, field)
        blocks += [nodes("Cast", block, to=TensorProto.FLOAT) for block in found]
    encoded = helper.make_node("Concat", blocks, [_own(taken.name, graph)], axis=1)
    ordered = [*nodes.made, encoded, *graph.node]
    del graph.node[:]
    graph.node.extend(ordered)
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))


def input_names(fields: Sequence[Field]) -> list[str]:
    """The columns' own names, unless an output has one."""
    outputs = "", "probabilities", "predictions", "values"
    return [field.name + " (column)" * (field.name in outputs) for field in fields]


def _own(name: str, graph: Any) -> str:
    return name if any(output.name == name for output in graph.output) else f"network/{name}"


class _Nodes:
    """Calling it adds a node, and gives its output's name. Numbers become constants."""

    def __init__(self) -> None:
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
        folded: dict[str, int] = {}
        for category, place in exact.items():
            if category == category.lower():
                # The runtime lowers only ASCII letters, and pandas writes the code 3 as 3.0.
                capitals = category.upper(), category.replace("ß", "ẞ").upper()
                forms = *capitals, category.title(), category.capitalize(), category
                folded |= {form.encode().lower().decode(): place for form in forms}
                folded |= {category.replace("i\u0307", "İ"): place}
                folded |= {f"{category}.0": place} if category.lstrip("-").isdigit() else {}
        lowered = self("StringNormalizer", name, case_change_action="LOWER", locale="C")
        first, second = self._look_up(name, exact), self._look_up(lowered, folded or exact)
        found = self("Unsqueeze", self("Where", self("Less", first, 0), second, first), [1])
        return [self("Equal", found, np.arange(len(exact)))]

    def _look_up(self, name: str, places: dict[str, int]) -> str:
        keys, values = list(places), list(places.values())
        return self("LabelEncoder", name, keys_strings=keys, values_int64s=values, default_int64=-1)
