"""A table's encoding as ONNX nodes, so that an exported model takes the table's own columns.

The network takes one float32 matrix. A ``Field`` says how one column of the user's table becomes
some of that matrix's columns: a category becomes one-hot, and a date becomes its days since 1970
and their phase in the year, the week and the day. ``readers/fields.py`` does that in Python. This
module does the same with ONNX operators, and an export that uses it checks that the two agree.

In an ONNX graph, tensors are called *values* and are referred to by name. So the functions here
pass and return a value as a ``str``. A *block* is a value of the shape (batch, some columns).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper

from ckb_lightning.core.schema import Field, Schema
from ckb_lightning.export.description import SECONDS_PER_DAY
from ckb_lightning.readers.numbers import missing_codes

#: The domain of ONNX's standard operators.
_STANDARD_DOMAIN = ""
#: The domain of ONNX's operators for classical machine learning, which has ``LabelEncoder``.
_ML_DOMAIN = "ai.onnx.ml"
#: The version of "ai.onnx.ml" that the nodes are written for.
_ML_OPSET = 2
#: The first version of ONNX's standard operators that has regular expressions.
_REGEX_OPSET = 20

#: An input cannot have the name of an output, nor the empty name, which means "absent" in ONNX.
_RESERVED_NAMES = ("", "probabilities", "predictions", "values")
#: The length in days of each cycle that a date has a phase in.
_CYCLE_DAYS = {"year": 365.2425, "week": 7.0, "day": 1.0}
#: The index of a text that is none of a field's categories. Its one-hot row is all zeros.
_NO_CATEGORY = -1

#: An RE2 pattern for "i" and a combining dot, the two characters that Python lowers "İ" to.
_LOWERED_DOTTED_I = r"\x{69}\x{307}"
#: An RE2 pattern that matches "i" with a combining dot, or "İ" itself.
_EITHER_DOTTED_I = rf"(?:{_LOWERED_DOTTED_I}|\x{{130}})"


def prepend_encoder(model: ModelProto, schema: Schema) -> None:
    """Replace a model's one input, the encoded matrix, by an input for each of the table's columns.

    Args:
        model: An ONNX model with exactly one input. It is changed in place.
        schema: The description of the model, with the table's ``fields``.
    """
    graph = model.graph
    matrix_input = graph.input.pop()
    _prefix_network_names(graph)

    builder = _GraphBuilder()
    # Of the user's marks for a missing cell, this keeps those that are numbers, such as -999.
    codes = missing_codes(schema.reading.get("missing_values"))
    float_blocks = []
    for field in schema.fields:
        name = _input_name(field)
        if field.kind == "category":
            input_type = TensorProto.STRING
            blocks = [_encode_category(builder, name, field)]
        else:
            input_type = TensorProto.DOUBLE
            blocks = _encode_number_or_date(builder, name, field, codes)
        graph.input.append(helper.make_tensor_value_info(name, input_type, ["batch"]))
        float_blocks += [builder.add("Cast", block, to=TensorProto.FLOAT) for block in blocks]

    # The joined blocks get the name by which the network's nodes refer to the old input.
    matrix_name = _network_name(matrix_input.name, graph)
    join = helper.make_node("Concat", float_blocks, [matrix_name], axis=1)

    # ONNX needs each node to come after those that it depends on.
    all_nodes = [*builder.nodes, join, *graph.node]
    del graph.node[:]
    graph.node.extend(all_nodes)
    _declare_opsets(model, builder.nodes)


def build_encoder_model(schema: Schema, like: ModelProto) -> ModelProto:
    """Return a model that only encodes a table, so that the encoding can be checked by itself.

    Args:
        schema: The description of a model, with the table's ``fields``.
        like: The model whose versions of ONNX and of its operators are to be used.
    """
    shape: list[str | int] = ["batch", len(schema.columns)]
    matrix_input = helper.make_tensor_value_info("inputs", TensorProto.FLOAT, shape)
    output = helper.make_tensor_value_info("values", TensorProto.FLOAT, shape)
    identity = helper.make_node("Identity", [matrix_input.name], [output.name])
    graph = helper.make_graph([identity], "encoder", [matrix_input], [output])

    opsets = [opset for opset in like.opset_import if opset.domain == _STANDARD_DOMAIN]
    model = helper.make_model(graph, ir_version=like.ir_version, opset_imports=opsets)
    prepend_encoder(model, schema)
    return model


class _GraphBuilder:
    """Collects the encoder's nodes in order, and names their outputs."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []

    def add(
        self, operator: str, *operands: str | float | list[int] | np.ndarray, **attributes: Any
    ) -> str:
        """Add a node, and return the name of its output.

        Args:
            operator: An ONNX operator, such as "Sub".
            operands: The names of values. Numbers and arrays become constants. A Python float
                becomes a double, so callers pass a float wherever the other operand is a double.
            attributes: The operator's attributes.
        """
        input_names = []
        for operand in operands:
            if isinstance(operand, str):
                input_names.append(operand)
            else:
                constant = numpy_helper.from_array(np.array(operand))
                input_names.append(self.add("Constant", value=constant))

        output_name = f"encoder/{len(self.nodes)}"
        domain = _ML_DOMAIN if operator == "LabelEncoder" else _STANDARD_DOMAIN
        node = helper.make_node(operator, input_names, [output_name], domain=domain, **attributes)
        self.nodes.append(node)
        return output_name


# Names and versions


def _input_name(field: Field) -> str:
    """Return the name of a column's input, which is its own unless that is reserved."""
    if field.name in _RESERVED_NAMES:
        return f"{field.name} (column)"
    return field.name


def _prefix_network_names(graph: GraphProto) -> None:
    """Rename the network's inner values, as a column of the table may have the name of one."""
    for node in graph.node:
        node.input[:] = [_network_name(name, graph) for name in node.input]
        node.output[:] = [_network_name(name, graph) for name in node.output]
    for value in (*graph.initializer, *graph.value_info):
        value.name = _network_name(value.name, graph)


def _network_name(name: str, graph: GraphProto) -> str:
    """Return a value's new name. The graph's outputs keep theirs, and so does an absent value."""
    is_output = any(output.name == name for output in graph.output)
    if is_output or not name:
        return name
    return f"network/{name}"


def _declare_opsets(model: ModelProto, new_nodes: Sequence[NodeProto]) -> None:
    """Declare the sets of operators that the encoder's nodes need."""
    model.opset_import.append(helper.make_opsetid(_ML_DOMAIN, _ML_OPSET))
    if any(node.op_type == "RegexFullMatch" for node in new_nodes):
        standard = next(opset for opset in model.opset_import if opset.domain == _STANDARD_DOMAIN)
        standard.version = max(standard.version, _REGEX_OPSET)


# Numbers and dates


def _encode_number_or_date(
    builder: _GraphBuilder, input_name: str, field: Field, codes: list[float]
) -> list[str]:
    """Return the blocks of a column of numbers, or of dates in seconds since 1970.

    The first block is the number less the field's ``offset``, with its ``fill`` for a missing cell.
    The offset is taken off in double precision, where float32 would lose the column's changes.
    Any sines and cosines of a date follow. A ``flagged`` field ends with a block that marks the
    missing cells. The ``codes`` are numbers, such as -999, that mean "missing" as NaN does.
    """
    column = builder.add("Unsqueeze", input_name, [1])
    is_missing = builder.add("IsNaN", column)
    if field.kind == "number":
        for code in codes:
            is_code = builder.add("Equal", column, float(code))
            is_missing = builder.add("Or", is_missing, is_code)
    if field.kind == "date":
        column = builder.add("Div", column, SECONDS_PER_DAY)

    filled = builder.add("Where", is_missing, float(field.fill), column)
    centred = builder.add("Sub", filled, float(field.offset))
    if field.reach is not None:
        # A date's days are cut off this far from the offset, so that no trend goes on for ever.
        centred = builder.add("Max", centred, -field.reach)
        centred = builder.add("Min", centred, field.reach)

    blocks = [centred]
    for part in field.parts[1:]:  # A date's first part is its days, which are done.
        blocks.append(_encode_cycle(builder, filled, part))
    if field.flagged:
        blocks.append(is_missing)
    return blocks


def _encode_cycle(builder: _GraphBuilder, days: str, part: str) -> str:
    """Return the block of a part such as "year sin": a wave of the date's phase in that cycle."""
    cycle, wave = part.split()
    if cycle == "week":  # Only the weekday counts, and not the time of day.
        days = builder.add("Floor", days)
    turns = builder.add("Div", days, _CYCLE_DAYS[cycle])

    # Whole turns are removed in double precision, so that the angle is accurate in float32.
    whole_turns = builder.add("Floor", turns)
    phase = builder.add("Sub", turns, whole_turns)
    angle = builder.add("Mul", phase, 2 * math.pi)
    angle = builder.add("Cast", angle, to=TensorProto.FLOAT)
    return builder.add(wave.title(), angle)  # The operator "Sin" or "Cos".


# Categories


def _encode_category(builder: _GraphBuilder, input_name: str, field: Field) -> str:
    """Return the one-hot block of a column of texts.

    A cell is looked up as it stands, and failing that in lower case. A field lists its categories
    in lower case unless case tells some apart, and "" is the category of a missing cell.
    """
    index_of_category = {category: index for index, category in enumerate(field.categories)}
    index_in_any_case = _look_up_in_any_case(builder, input_name, index_of_category)
    exact_index = _look_up(builder, input_name, index_of_category)

    has_no_exact_match = builder.add("Less", exact_index, 0)
    index = builder.add("Where", has_no_exact_match, index_in_any_case, exact_index)
    index_column = builder.add("Unsqueeze", index, [1])
    return builder.add("Equal", index_column, np.arange(len(index_of_category)))


def _look_up_in_any_case(
    builder: _GraphBuilder, input_name: str, index_of_category: Mapping[str, int]
) -> str:
    """Return each cell's index among the categories that are in lower case, ignoring its own case.

    The runtime lowers only ASCII letters. So the ASCII categories are looked up in one table, and
    each of the others is matched by a regular expression.
    """
    ascii_categories = {}
    other_categories = {}
    for category, index in index_of_category.items():
        if category != category.lower():  # A category with capitals only ever matches exactly.
            continue
        if category.isascii():
            ascii_categories[category] = index
        else:
            other_categories[category] = index

    table = dict(ascii_categories)
    for category, index in ascii_categories.items():
        if category.lstrip("-").isdigit():
            table[f"{category}.0"] = index  # pandas writes the code 3 as 3.0.
    # LabelEncoder needs at least one entry. Neither stand-in changes the result: the patterns below
    # match the other categories anyway, and ``_NO_CATEGORY`` is what a failed look-up gives.
    if not table:
        table = other_categories or {"": _NO_CATEGORY}

    lowered = builder.add("StringNormalizer", input_name, case_change_action="LOWER", locale="C")
    indices = _look_up(builder, lowered, table)
    for category, index in other_categories.items():
        matches = builder.add(
            "RegexFullMatch", input_name, pattern=_case_insensitive_pattern(category)
        )
        indices = builder.add("Where", matches, index, indices)
    return indices


def _look_up(builder: _GraphBuilder, texts: str, index_of_text: Mapping[str, int]) -> str:
    """Return the index of each text by a table, or ``_NO_CATEGORY`` where the table lacks it."""
    return builder.add(
        "LabelEncoder",
        texts,
        keys_strings=list(index_of_text),
        values_int64s=list(index_of_text.values()),
        default_int64=_NO_CATEGORY,
    )


def _case_insensitive_pattern(category: str) -> str:
    r"""Return a pattern in RE2's syntax for the texts that Python lowers to this category.

    RE2 is the library that runs ONNX's regular expressions. Every character is written as its code
    point, so that none has a special meaning. "(?i)" ignores case, but does not match "İ" to the
    two characters that Python lowers it to, so that letter is added as an alternative.

    Example:
        >>> print(_case_insensitive_pattern("né"))
        (?i)\x{6e}\x{e9}
    """
    pattern = "".join(f"\\x{{{ord(character):x}}}" for character in category)
    return "(?i)" + pattern.replace(_LOWERED_DOTTED_I, _EITHER_DOTTED_I)
