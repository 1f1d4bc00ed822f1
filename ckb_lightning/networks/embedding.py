"""Embedding with a frozen backbone, and what makes that quick on a CPU."""

import copy
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval

from ckb_lightning.core.errors import InputError
from ckb_lightning.networks.network import Network

#: They name a cache only where a backbone has them, so that released caches keep their names.
_LATER_FACTS = {"tokenizer", "mean_pooling", "model_args", "pooling", "bgr"}
#: A smaller backbone spends its time on calls, and gains nothing from a streamlined copy.
_FEWEST_PARAMETERS = 2_000_000
#: A batch of so many pixels keeps a thread's activations in the processor's cache.
_PIXELS = 4 * 224 * 224
_COPIES: WeakKeyDictionary[Network, tuple[Any, nn.Module, Any]] = WeakKeyDictionary()


def has_bfloat16() -> bool:
    """Whether the processor computes in it. Elsewhere it is emulated, and slower than float32."""
    known = hasattr(torch.cpu, "get_capabilities")  # Older versions of torch do not say.
    return known and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def resolved_precision(precision: str) -> str:
    """What ``"auto"`` means on this processor."""
    return precision if precision != "auto" else "bfloat16" if has_bfloat16() else "float32"


@dataclass(frozen=True)
class FrozenBackbone:
    """A network's backbone as an ``Embedder``, which is all that the data may know of it."""

    _network: Network

    @property
    def streamlines(self) -> bool:
        """Whether images go through a quicker copy of the backbone."""
        backbone = self._network.backbone
        named = backbone.description["name"] != "custom" and "takes" not in backbone.description
        plain = (weight := self._network.head.weight).is_cpu and weight.dtype == torch.float32
        return named and plain and sum(map(len, _flat(backbone))) >= _FEWEST_PARAMETERS

    @property
    def precision(self) -> str:
        wanted = self._network.backbone.description.get("precision") == "bfloat16"
        return "bfloat16" if wanted and self.streamlines and has_bfloat16() else "float32"

    def identity(self, shape: list[int]) -> tuple[dict[str, Tensor], str]:
        backbone = self._network.backbone
        facts = {key: backbone.description.get(key) for key in ("name", "mean", "std", "size")}
        facts |= {
            key: backbone.description[key]
            for key in sorted(_LATER_FACTS & backbone.description.keys())
        }
        facts |= {"precision": self.precision} if self.precision != "float32" else {}
        return backbone.state_dict(), f"{shape} {facts} {backbone}"

    def __call__(self, inputs: Tensor) -> Tensor:
        like = self._network.head.weight
        inputs = inputs.to(like if inputs.is_floating_point() else like.device)
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            if inputs.ndim != 4 or not self.streamlines:
                return self._network.backbone_output(inputs).float().cpu()
            images, dtype = self._network.inputs(inputs), getattr(torch, self.precision)
            backbone, layout = self._streamlined(images.shape[1:], dtype)
            size = max(_PIXELS * torch.get_num_threads() // images[0, 0].numel(), 1)
            batches = images.to(dtype, memory_format=layout).split(size)
            return torch.cat([backbone(batch) for batch in batches]).float()

    def _streamlined(self, shape: torch.Size, dtype: torch.dtype) -> tuple[nn.Module, Any]:
        """The copy, and the layout that it takes. It is made again if the weights have changed."""
        backbone = self._network.backbone
        state = dtype, [float(part[:64].sum()) for part in _flat(backbone)]
        if _COPIES.get(self._network, [None])[0] != state:
            noise = torch.randn(1, *shape, generator=torch.Generator().manual_seed(0))
            folded: Any = fold_batch_norm(backbone, noise).to(dtype)
            try:
                layout = torch.channels_last
                folded.to(memory_format=layout)(noise.to(dtype, memory_format=layout))
            except (RuntimeError, InputError):  # Its code takes views that need the usual layout.
                layout = torch.contiguous_format
            _COPIES[self._network] = state, folded.to(memory_format=layout), layout
        return _COPIES[self._network][1:]


def fold_batch_norm(model: nn.Module, sample: Tensor) -> nn.Module:
    """A copy for evaluation, with each batch norm merged into the convolution that feeds it.

    If that changes the result for ``sample``, as where another layer also reads a convolution,
    nothing is merged.
    """
    from timm.layers import BatchNormAct2d

    folded, pairs = copy.deepcopy(model).eval(), {}
    names = {layer: name for name, layer in folded.named_modules()}
    latest: list[Any] = [None, None]

    def note(layer: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        if isinstance(layer, nn.Conv2d):
            latest[:] = layer, output
        elif inputs[0] is latest[1] and layer.running_mean is not None:
            pairs[layer] = latest[0]

    norms = nn.BatchNorm2d, BatchNormAct2d
    watched = [layer for layer in names if isinstance(layer, nn.Conv2d) or type(layer) in norms]
    hooks = [layer.register_forward_hook(note) for layer in watched]
    expected = folded(sample)
    for hook in hooks:
        hook.remove()
    for norm, convolution in pairs.items():
        folded.set_submodule(names[convolution], fuse_conv_bn_eval(convolution, norm))  # type: ignore[arg-type]
        folded.set_submodule(names[norm], getattr(norm, "act", nn.Identity()))
    same = (folded(sample) - expected).norm() <= 1e-4 * expected.norm()
    return folded if same else copy.deepcopy(model).eval()


def _flat(module: nn.Module) -> list[Tensor]:
    return [parameter.detach().flatten() for parameter in module.parameters()]
