"""The part of the module that builds its network, from its settings and the data."""

from dataclasses import replace
from typing import Any, ClassVar

from lightning import LightningModule, Trainer
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from ckb_lightning.errors import InputError, listing, warn
from ckb_lightning.losses import Context
from ckb_lightning.modules.batches import (
    Part,
    like,
)
from ckb_lightning.modules.lifecycle import Lifecycle
from ckb_lightning.modules.objective import Objective
from ckb_lightning.modules.settings import RemembersCall, Settings
from ckb_lightning.modules.tasks import Classes, Values
from ckb_lightning.networks import Network, build_backbone
from ckb_lightning.networks.backbones import check_takes
from ckb_lightning.networks.embedding import FrozenBackbone
from ckb_lightning.networks.heads import grown
from ckb_lightning.readers.labels import class_key
from ckb_lightning.schema import Needs, Schema, Supplier, Task


class Building(RemembersCall, LightningModule):
    """Meets the Trainer and the data. ``AdaptationModule`` sets these attributes."""

    task: ClassVar[Task]
    network: Network
    objective: Objective
    #: Classes, columns and scaling. It is None until the model has seen data or a checkpoint.
    schema: Schema | None
    _settings: Settings
    _task: Classes | Values
    _seed: int
    _answered: dict[str, str]
    _trained: bool
    #: Whether its weights were trained for another run, and whether they have learnt ``unknown``.
    started_elsewhere: bool = False
    _knows_unknown: bool = False

    @LightningModule.trainer.setter  # type: ignore[attr-defined]
    def trainer(self, trainer: Any) -> None:
        LightningModule.trainer.fset(self, trainer)  # type: ignore[attr-defined]
        if isinstance(trainer, Trainer):
            if not any(isinstance(callback, Lifecycle) for callback in trainer.callbacks):  # type: ignore[attr-defined]
                trainer.callbacks.insert(0, Lifecycle(Building))  # type: ignore[attr-defined]
            self._state_needs()

    def needs(self, embeddings: bool = True) -> Needs:
        """What to ask of a DataModule. A frozen backbone may take ``embeddings`` for images."""
        embeddings = embeddings and self.schema is not None and self.network.takes_embeddings
        size = 28 if self._settings["backbone"] == "lenet" else 224
        embedder = FrozenBackbone(self.network) if embeddings else None
        return Needs(
            self.task,
            size,
            self.schema,
            embedder,
            dict(self._answered),
            self._settings["backbone"] in (None, "none"),
            tuple(self._given_classes),
        )

    def _state_needs(self) -> Supplier | None:
        """Tell the DataModule, if it listens. A wrapped model that is trained asks for nothing."""
        data = getattr(self._trainer, "datamodule", None)
        leads = self._trainer is not None and self.trainer.lightning_module is self
        if not isinstance(data, Supplier) or (self.schema is not None and not leads):
            return None
        data.serve(self.needs(embeddings=leads))
        return data

    @property
    def _given_classes(self) -> list[str]:
        built = hasattr(self, "network")
        return self.network.backbone.description.get("classes", []) if built else []

    def _meet_data(self, fitting: bool = False) -> None:
        self._follow_hparams()
        data = self._state_needs() if self.schema is None or fitting else None
        if self.schema is None and data is not None and (schema := data.offer()) is not None:
            self._adopt(schema)
        if self.schema is None:
            return
        if self._settings["open_set"] and self.schema.unknown is None:
            self._adopt(self.schema)  # Which adds the output.
        if data is not None and fitting:
            self._meet_fit(data)

    def _meet_fit(self, data: Supplier) -> None:
        """Make room for the fit's classes and sources."""
        count = data.source_count()
        new_source = self.started_elsewhere and count and self.task == "classification"
        if new_source:
            self._meet_new_source(data)
        self._add_classes(data.new_classes(), "The target_labels add")
        self.network.keep_sources(count)
        self._note_source(not count)
        if new_source:
            self._check_nothing_is_forgotten(data)

    def _add_classes(self, names: list[str], cause: str) -> None:
        if names and self.schema is not None:
            warn(f"{cause} {len(names)} new class(es): {listing(names)}.")
            self._adopt(self.schema.extended(names, False))

    def _meet_new_source(self, data: Supplier) -> None:
        """Its further classes are added, unless it has none in common with the model."""
        assert self.schema is not None
        known, classes = set(map(class_key, self.schema.outputs)), data.source_classes()
        further = [name for name in classes if class_key(name) not in known]
        if further == classes:
            raise InputError(
                f"The source has the classes {listing(classes)}, and the trained model "
                f"{listing(self.schema.outputs)}. They are matched by name: name them alike."
            )
        self._add_classes(further, "The source adds")

    def _check_nothing_is_forgotten(self, data: Supplier) -> None:
        schema = self.schema
        assert schema is not None
        taught = set(map(class_key, data.source_classes() + data.answered_classes()))
        counts = zip(schema.outputs, schema.counts or [1] * len(schema.outputs), strict=True)
        learnt = [name for name, count in counts if count or name in schema.added]
        if lost := [x for x in learnt if class_key(x) not in taught and x != schema.unknown]:
            raise InputError(
                f"The trained model knows {listing(lost)}, which the source lacks, and a fit on "
                "it would forget that. Add such rows as a source or as target_labels, or give no "
                "source."
            )

    def _meet_batch(self, source: Part | None) -> None:
        """With the user's own loaders, the first batch shows what the inputs are like."""
        if self.schema is None and source is not None:
            shape = list(source.inputs.shape[1:]) if isinstance(source.inputs, Tensor) else []
            count = self.network.head.out_features - self._settings["open_set"]
            names = self._given_classes or [str(number) for number in range(count)]
            sample = tree_map_only(Tensor, lambda x: x[:2], source.inputs)
            self._adopt(
                Schema(self.task, "tensors", shape, names), like(self.network.head.weight, sample)
            )

    @property
    def _several(self) -> bool:
        return self.schema is not None and not self.schema.shape

    def _build(
        self, outputs: int, schema: Schema | None = None, saved: dict[str, Any] | None = None
    ) -> None:
        settings = self._settings
        size = schema.shape[1:] if schema is not None and len(schema.shape) == 3 else None
        backbone = build_backbone(
            settings["backbone"],
            pretrained=settings["pretrained"],
            size=size,
            saved=saved,
            channels=schema.shape[0] if schema is not None and len(schema.shape) == 2 else None,
        )
        facts = backbone.description
        facts["width"] = facts["width"] or settings["in_features"]
        if saved is None and settings["freeze_backbone"]:
            facts["precision"] = settings["embedding_precision"]
        widths, order = settings["bottleneck"], settings["layer_order"]
        apart = settings["batch_norm"] == "target" and bool(settings["losses"])
        self.network = Network(backbone, widths, outputs, order, settings["freeze_backbone"], apart)
        self._make_objective()

    def _make_objective(self) -> None:
        head = self.network.head
        context = Context(head.in_features, head.out_features, self.task == "classification")
        self.objective = Objective(self._settings["losses"], context, self._settings).to(
            head.weight
        )
        self._brief_terms()

    def _adopt(self, schema: Schema, sample: Any = None) -> None:
        """Fit the network to the data that ``schema`` describes."""
        name = self._settings["backbone"]
        if schema.kind != "texts":  # Only a backbone's own files say whether it reads texts.
            check_takes(name, "signals" if name == "rocket" else "images", schema)
        if not hasattr(self, "network"):
            self._build(len(schema.outputs) + self._settings["open_set"], schema)
        check_takes(name, self.network.backbone.description.get("takes", "images"), schema)
        count, opens = self.network.head.out_features, self._settings["open_set"]
        indices = [str(index) for index in range(count - opens)]
        if self.task == "classification" and schema.outputs == indices[: len(schema.outputs)]:
            lacking = [0] * (len(indices) - len(schema.outputs))  # The highest indices.
            schema = replace(
                schema, outputs=indices, counts=schema.counts and schema.counts + lacking
            )
        schema = schema.extended([], opens)
        if len(schema.outputs) - len(schema.foreign) <= count < len(schema.outputs):
            self.network.head = grown(self.network.head, count := len(schema.outputs))
            self._make_objective()
        if count != len(schema.outputs):
            raise InputError(
                f"The model has {count} outputs, but the source has {len(schema.outputs)}: "
                f"{listing(schema.outputs)}. Leave the number out, and it comes from the data."
            )
        self.network.adopt(schema, sample)
        if self._given_classes and (sample is not None or schema.kind != "tensors"):
            self.network.try_out(schema, sample)
        self.schema = schema
        self._brief_terms()
        self._state_needs()

    def _check_built(self) -> None:
        if not hasattr(self, "network"):
            argument = "num_classes" if self.task == "classification" else "num_outputs"
            raise InputError(f"Pass {argument} to the model, or fit it on a PairedDataModule.")

    def _note_source(self, gone: bool) -> None:
        """Refuse what cannot be done without one."""
        objective = self.objective
        if gone and not objective.context.sourceless:
            others = [n for n, t in objective.terms.items() if not (t.polls or t.votes)]
            reasons = {
                "The model is not trained": not self._trained,
                "A regression has no clusters to go by": self.task == "regression",
                "Only method/recommended adapts without one": not objective.polls or others,
                "Unknown rows are found by comparing with the source's": self._settings["open_set"]
                and not self._knows_unknown,
            }
            for reason in (reason for reason, holds in reasons.items() if holds):
                raise InputError(f"There is no source. {reason}. Give --data.source.")
        objective.context.sourceless = gone

    def _brief_terms(self) -> None:
        context, backbone, name = (
            self.objective.context,
            self.network.backbone,
            self._settings["backbone"],
        )
        learns = any(parameter.requires_grad for parameter in backbone.parameters())
        context.fixed_embeddings, context.seed = not learns, self._seed
        pretrained = isinstance(name, str) and self._settings["pretrained"]
        normed = any(hasattr(layer, "running_mean") for layer in backbone.modules())
        polls = any(term.polls for term in self.objective.terms.values())
        context.fine_tunes = polls and learns and pretrained and normed
        if (schema := self.schema) is not None:
            given, opens = self._settings["class_weights"], self._settings["open_set"]
            context.class_weights = (
                None if given is None else self._task.class_weights(given, schema)
            )
            context.foreign = schema.foreign
            context.unknown = schema.unknown_index if opens else None

    def _head_parameters(self) -> list[nn.Parameter]:
        """In an order that does not depend on when the network was built."""
        parts = self.network.bottleneck, self.network.head, self.objective, self
        backbone = set(self.network.backbone.parameters())
        ordered = dict.fromkeys(p for part in parts for p in part.parameters())
        return [p for p in ordered if p not in backbone and p.requires_grad]

    def _follow_hparams(self) -> None:
        built = hasattr(self, "network")
        if self._settings.follow(self.hparams, built) and built:
            self.objective.configure(self._settings)
            self._brief_terms()
