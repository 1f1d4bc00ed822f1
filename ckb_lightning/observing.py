"""What moved, for an estimator: the same reference and diagnosis as a run has."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from sklearn.utils import gen_batches
from torch import Tensor

from ckb_lightning.encoding import MOST_COLUMNS, Encoder, take
from ckb_lightning.errors import InputWarning
from ckb_lightning.labelling import Diagnosis
from ckb_lightning.labelling.diagnosis import new_class
from ckb_lightning.labelling.novelty import lying_apart
from ckb_lightning.monitoring import summing
from ckb_lightning.monitoring.columns import watched
from ckb_lightning.monitoring.diagnosing import diagnose_batch, diagnose_fit
from ckb_lightning.monitoring.outcomes import Outcomes
from ckb_lightning.monitoring.reference import Profile, Reference
from ckb_lightning.schema import Schema


@dataclass
class Observer:
    """A fitted estimator, as its ``encoder`` and a function that will ``score`` encoded rows."""

    encoder: Encoder
    score: Callable[[Tensor], Tensor]
    schema: Schema

    def of_fit(
        self, X: Any, labels: Tensor, X_target: Any, claims: summing.Claims, closed: bool
    ) -> tuple[Reference, Diagnosis]:
        """With ``closed``, the classes are clusters, and the target should have no others."""
        most, samples = summing.sample_size(min(X.shape[1], MOST_COLUMNS)), {}
        for role, inputs in (("target", X_target), ("source", X)):
            rows = np.random.default_rng(0).permutation(inputs.shape[0])[:most]
            with warnings.catch_warnings(action="ignore", category=InputWarning):  # Given before.
                samples[role] = self._sample(take(inputs, rows))
        samples["source"] = samples["source"]._replace(labels=labels[rows])
        importance = summing.permutation_importance(
            self.schema, lambda count: [x.embeddings[:count] for x in samples.values()], self.score
        )
        reference = summing.summed(self.schema, samples, importance, claims)
        target, source = (x.embeddings for x in samples.values())
        share = float(lying_apart(source, target).float().mean()) if closed else 0.0
        reference.estimate = reference.estimate and reference.estimate.doubted(share)
        self._tally(outcomes := Outcomes(self.schema.positive), samples["target"].scores)
        found = diagnose_fit(outcomes, reference, self.schema)
        return reference, replace(found, issues=found.issues + [new_class(share)] * bool(share))

    def of_batch(self, X: Any, reference: Reference) -> Diagnosis:
        outcomes, profiles = Outcomes(self.schema.positive), []
        for rows in gen_batches(X.shape[0], 8192):
            domain, places, inputs, scores, _ = self._sample(take(X, rows))
            values = watched(self.schema, domain, places, inputs.numpy(), scores.numpy())
            profiles.append(Profile.of(reference.columns, values))
            self._tally(outcomes, scores)
        return diagnose_batch(outcomes, sum(profiles[1:], profiles[0]), reference)

    def _sample(self, X: Any) -> summing.Sample:
        inputs = self.encoder.transform(X, torch.float64)
        scores = torch.cat([self.score(part) for part in inputs.split(2048)])
        return summing.Sample(self.encoder.domain(X), np.arange(len(inputs)), inputs, scores)

    def _tally(self, outcomes: Outcomes, scores: Tensor) -> None:
        if self.schema.task == "classification":
            outcomes.add(scores.argmax(1).numpy(), scores.softmax(1).numpy(), None)
        else:
            outcomes.add(scores.numpy(), None, None)
