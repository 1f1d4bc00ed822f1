"""What was read, for the user to check."""

import os
from collections import Counter
from typing import Any

import numpy as np

from ckb_lightning.core.errors import listing
from ckb_lightning.readers.domain import Domain
from ckb_lightning.readers.images import ImageRows
from ckb_lightning.readers.texts import TextRows


def overview(domain: Domain) -> dict[str, Any]:
    """As plain data, for ``summary.json``."""
    found: dict[str, Any] = {"name": domain.name, "rows": len(domain), "kind": domain.rows.kind}
    if domain.rows.kind != "texts":
        found["shape"] = list(domain.rows.shape)
    for field in domain.fields:
        found.setdefault("columns", {}).setdefault(field.kind, []).append(field.name)
    if domain.labels is not None and domain.labels.dtype == object:
        found["classes"] = dict(Counter(x for x in domain.labels if x is not None).most_common())
    if domain.origins is not None:
        found["sources"] = dict(
            zip(domain.sources, np.bincount(domain.origins).tolist(), strict=True)
        )
    return found | {"notes": list(dict.fromkeys(domain.notes))}


def lines(role: str, found: dict[str, Any]) -> list[str]:
    shape = found.get("shape", [])
    what = f"{found['kind']} of {' x '.join(map(str, shape))}" if shape else found["kind"]
    if found["kind"] == "signals":
        what = "signals of {} channel(s) and {} steps".format(*shape)
    what = "rows" if "columns" in found else what
    details = [f"{count:,} from {name}" for name, count in found.get("sources", {}).items()]
    if role == "source":
        columns = found.get("columns", {}).items()
        details += [f"{len(names):,} {kind} column(s): {listing(names)}" for kind, names in columns]
    if classes := found.get("classes"):
        counts = listing(f"{name} ({count:,})" for name, count in classes.items())
        details.append(
            f"{len(classes):,} classes{', for scores only' * (role != 'source')}: {counts}"
        )
    origin = f"{len(found['sources'])} sources" if "sources" in found else found["name"]
    head = f"{role.capitalize()}: {found['rows']:,} {what} from {origin}"
    return [head, *(f"  {line}" for line in details + found["notes"])]


def shared_share(source: Domain, target: Domain) -> float:
    """Of the target's files or texts that the source has too. Other data is 0 or 1."""
    if isinstance(source.rows, ImageRows) and isinstance(target.rows, ImageRows):
        known = set(map(os.path.abspath, source.rows.paths))
        return float(np.mean([os.path.abspath(path) in known for path in target.rows.paths]))
    if isinstance(source.rows, TextRows) and isinstance(target.rows, TextRows):
        known = set(source.rows.texts)
        return float(np.mean([text in known for text in target.rows.texts]))
    if len(source) != len(target) or not (source.rows.in_memory and target.rows.in_memory):
        return 0.0
    rows = np.linspace(0, len(source) - 1, 50, dtype=int)
    return float(np.array_equal(source.rows.take(rows).numpy(), target.rows.take(rows).numpy()))
