"""The two kinds of model in the stack, boosted trees and a linear model, as plain tensors.

The *stack* is the model of the source that does not adapt, and is a weighted mean of these
*members*. They are fitted with LightGBM and scikit-learn. In this form a checkpoint can hold them
without a pickle, and they export to ONNX with the rest of the network. Checkpoints store the fields
by name, so those must not be renamed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from ckb_lightning.core.tasks import Task

if TYPE_CHECKING:
    from lightgbm import Booster

#: A leaf's threshold. No row is above it, so every row stays at the leaf.
_NEVER_EXCEEDED = torch.finfo(torch.float32).max
#: A linear model's inputs are cut off at this many times its ``spread``, so that it extrapolates no
#: further.
_MAX_DEVIATIONS = 5

#: A node of a tree, with all below it, as LightGBM's ``dump_model`` describes it.
_DumpedNode = dict[str, Any]


@dataclass
class Trees:
    """Boosted trees, with the nodes of all the trees in one table.

    A leaf is its own child. So every row can take the same number of steps down every tree.

    Attributes:
        roots: The first node of each round's tree for each output, (rounds, outputs).
        columns: The input column that each node tests, (nodes,).
        thresholds: The value that each node compares that column with.
        children: Each node's left child. A row above the threshold goes to the node after that.
        values: What each leaf adds to its output. It is 0 for the other nodes.
        depth: The most tests on the way to a leaf.
    """

    roots: Tensor
    columns: Tensor
    thresholds: Tensor
    children: Tensor
    values: Tensor
    depth: int

    @classmethod
    def from_lightgbm(
        cls,
        boosters: Sequence["Booster"],
        min_leaf_rows: int = 0,
        counted_rows: Tensor | None = None,
    ) -> Self:
        """Convert one LightGBM model, or one for each output. Their inputs must have had no NaN.

        Args:
            boosters: The models.
            min_leaf_rows: A leaf of fewer rows is pruned. LightGBM's own limit is only an estimate,
                which it makes from the loss's curvature.
            counted_rows: The rows that count towards that. By default all the training rows do.
        """
        nodes = [_pruned(root, min_leaf_rows) for root in _root_nodes(boosters, counted_rows)]
        depths = [0] * len(nodes)
        n_outputs = sum(booster.num_model_per_iteration() for booster in boosters)
        # So far the nodes are only the roots, which are the first rows of the table.
        roots = torch.arange(len(nodes)).view(-1, n_outputs)

        # A breadth-first walk: each node's children are appended to the list that is being read.
        # A row of the table is (column, threshold, left child, value).
        table = []
        for index, node in enumerate(nodes):
            if "leaf_value" in node:
                table.append((0, _NEVER_EXCEEDED, index, float(node["leaf_value"])))
            else:
                table.append((node["split_feature"], node["threshold"], len(nodes), 0.0))
                nodes += [node["left_child"], node["right_child"]]
                depths += [depths[index] + 1] * 2

        columns, thresholds, children, values = map(torch.tensor, zip(*table, strict=True))
        return cls(roots, columns, thresholds, children, values, max(depths))

    def __call__(self, rows: Tensor) -> Tensor:
        """Return the sum of the trees' leaves for each row and output, (rows, outputs)."""
        roots = self.roots.to(rows.device)
        columns = self.columns.to(rows.device)
        thresholds = self.thresholds.to(rows.device)
        children = self.children.to(rows.device)
        values = self.values.to(rows.device)

        n_rows = rows.shape[0]  # Unlike ``len``, this leaves the batch size free in an export.
        n_trees = roots.numel()
        float_rows = rows.float()  # The thresholds are float32.

        # Each row has a current node in each tree. An export repeats this loop's operators for
        # every level, so it has as few as it can.
        nodes = roots.flatten().repeat(n_rows)
        for _ in range(self.depth):
            tested_columns = columns.index_select(0, nodes).view(n_rows, n_trees)
            tested_values = float_rows.gather(1, tested_columns).view(-1)
            left_children = children.index_select(0, nodes)
            goes_right = tested_values > thresholds.index_select(0, nodes)
            nodes = left_children + goes_right

        leaves = values.index_select(0, nodes).to(rows.dtype)
        return leaves.view(n_rows, *roots.shape).sum(1)


def _root_nodes(boosters: Sequence["Booster"], counted_rows: Tensor | None) -> list[_DumpedNode]:
    """Return all the trees, round by round. A model with fewer rounds gets trees that add 0."""
    trees_by_booster = []
    for booster in boosters:
        trees = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
        if counted_rows is not None:
            for tree in trees:
                _recount(tree, counted_rows.numpy(), np.arange(len(counted_rows)))
        trees_by_booster.append(trees)

    roots: list[_DumpedNode] = []
    for trees_of_round in zip_longest(*trees_by_booster, fillvalue={"leaf_value": 0.0}):
        roots += trees_of_round
    return roots


def _recount(node: _DumpedNode, rows: np.ndarray, indices: np.ndarray) -> None:
    """Replace a tree's counts of training rows by those of the ``rows`` at some indices."""
    if "leaf_value" in node:
        node["leaf_count"] = len(indices)
        return
    node["internal_count"] = len(indices)
    goes_right = rows[indices, node["split_feature"]] > node["threshold"]
    _recount(node["left_child"], rows, indices[~goes_right])
    _recount(node["right_child"], rows, indices[goes_right])


def _pruned(node: _DumpedNode, min_rows: int) -> _DumpedNode:
    """Return a tree in which a split that sets too few rows apart gives way to its other side."""
    if "leaf_value" in node:
        return node

    left, right = node["left_child"], node["right_child"]
    smaller, larger = sorted([left, right], key=_count_rows)
    if _count_rows(smaller) >= min_rows:
        children = {"left_child": _pruned(left, min_rows), "right_child": _pruned(right, min_rows)}
        return node | children
    if _count_rows(larger) >= min_rows:
        return _pruned(larger, min_rows)
    return {"leaf_value": node["internal_value"]}  # Only both sides together have enough rows.


def _count_rows(node: _DumpedNode) -> int:
    """Return how many training rows reached a node."""
    if "leaf_value" in node:
        return node["leaf_count"]
    return node["internal_count"]


@dataclass
class LinearModel:
    """A linear function of the scaled columns.

    Attributes:
        centre: What is subtracted from each column, (width,).
        weight: The coefficients, (width, outputs).
        bias: The intercepts, (outputs,).
        spread: What all the columns are divided by, which is the widest one's deviation.
    """

    centre: Tensor
    weight: Tensor
    bias: Tensor
    spread: float

    def __call__(self, rows: Tensor) -> Tensor:
        """Return logits or values, (rows, outputs)."""
        scaled = scale_and_clip(rows, self.centre.to(rows), self.spread)
        return scaled @ self.weight.to(rows) + self.bias.to(rows)


def scale_and_clip(rows: Tensor, centre: Tensor, spread: float) -> Tensor:
    """Return the rows as a ``LinearModel`` sees them: centred, scaled and cut off."""
    return ((rows - centre) / spread).clamp(-_MAX_DEVIATIONS, _MAX_DEVIATIONS)


Member = Trees | LinearModel


def member_predictions(scores: Tensor, task: Task) -> Tensor:
    """Turn a member's outputs into class probabilities or values.

    For two classes a member gives only one logit, which is that of the second class.
    """
    if task.is_classification and scores.shape[1] == 1:
        return torch.cat([-scores, scores], 1).sigmoid()
    return task.to_predictions(scores)  # That is a softmax for classes. Values stay as they are.
