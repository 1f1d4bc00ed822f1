"""Embeds inputs with a frozen backbone, and does so quickly on a CPU.

The *backbone* is a network's feature extractor, and its *description* is a dict of plain facts
about it. A frozen one never changes, so the data package runs it once over each domain and caches
its output, the *embeddings*. On a CPU, a large image backbone is run as a *fast copy*, unless it is
the user's own module. Where it can, the copy has its batch norm folded into its convolutions, skips
the tokens that a transformer never reads, and uses torch's channels-last memory layout. None of
that changes an embedding. The copy may also compute in bfloat16. It never does in 8 bits, as
several percent of the predictions would then differ from those of an export.
"""

from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError
from ckb_lightning.core.tensors import moved_to
from ckb_lightning.networks.class_token import skip_unread_tokens
from ckb_lightning.networks.folding import fold_batch_norm
from ckb_lightning.networks.network import Network

#: A cache's folder is named by a digest of ``FrozenBackbone.identity``. These keys of the
#: backbone's description are always part of that name.
_CACHE_KEYS = ("name", "mean", "std", "size")
#: These keys are part of a cache's name only if the description has them, so that earlier releases'
#: caches keep their names.
_OPTIONAL_CACHE_KEYS = (
    "bgr",
    "mean_pooling",
    "model_args",
    "pooling",
    "tokenizer",
    "closing_padding",
)
#: With fewer parameters, the overhead of calling the layers dominates, and a fast copy is no gain.
_MIN_PARAMETERS = 2_000_000
#: A batch of this many pixels for each thread keeps its activations in the processor's cache.
_PIXELS_PER_THREAD = 4 * 224 * 224
#: A change of weights is noticed from the sum of this many of each parameter's first values.
_CHECKSUM_VALUES = 64


@dataclass(frozen=True)
class FrozenBackbone:
    """A network's frozen backbone, in the form of the data package's ``Embedder`` protocol.

    Two instances are equal if they wrap the same network, so that an instance can be the key under
    which the data keeps its embeddings.
    """

    _network: Network

    def __call__(self, inputs: Tensor) -> Tensor:
        """Return a batch's embeddings, as float32 (rows, width) on the CPU."""
        weight = self._network.head.weight  # It gives the network's device and dtype.
        inputs = moved_to(weight, inputs)  # Only floats are cast, so a text's bytes stay bytes.
        with torch.no_grad(), torch.autocast(weight.device.type, enabled=False):
            if inputs.ndim == 4 and self.uses_fast_copy:  # Four axes are a batch of images.
                return self._embed_with_fast_copy(inputs)
            # This scales the inputs, and then runs the backbone.
            return self._network.backbone_output(inputs).float().cpu()

    def identity(self, shape: list[int]) -> tuple[dict[str, Tensor], str]:
        """Return all that the embeddings of inputs of that shape depend on, to name their cache.

        Returns:
            The backbone's weights, and a text that describes its layers and preprocessing. Any
            change to that text, even to the name of a layer's class, orphans the users' caches.
        """
        backbone = self._network.backbone
        description = backbone.description
        preprocessing = {key: description.get(key) for key in _CACHE_KEYS}
        for key in _OPTIONAL_CACHE_KEYS:
            if key in description:
                preprocessing[key] = description[key]
        if self.precision != "float32":
            preprocessing["precision"] = self.precision
        return backbone.state_dict(), f"{shape} {preprocessing} {backbone}"

    @property
    def uses_fast_copy(self) -> bool:
        """Whether images go through a fast copy of the backbone."""
        backbone = self._network.backbone
        takes_images = "takes" not in backbone.description  # Only texts and signals set that key.
        if backbone.is_custom or not takes_images:
            return False

        weight = self._network.head.weight
        if not weight.is_cpu or weight.dtype != torch.float32:
            return False

        n_parameters = sum(parameter.numel() for parameter in backbone.parameters())
        return n_parameters >= _MIN_PARAMETERS

    @property
    def precision(self) -> str:
        """The precision that the backbone computes in here: "bfloat16" or "float32"."""
        # The code that builds the model stores the result of ``resolve_precision`` under this key.
        wants_bfloat16 = self._network.backbone.description.get("precision") == "bfloat16"
        if wants_bfloat16 and self.uses_fast_copy and has_bfloat16():
            return "bfloat16"
        return "float32"

    def _embed_with_fast_copy(self, images: Tensor) -> Tensor:
        normalised = self._network.inputs(images)  # ``inputs`` is the layer that scales them.
        dtype = getattr(torch, self.precision)
        fast_copy = _get_fast_copy(self._network, normalised.shape[1:], dtype)

        pixels_per_batch = _PIXELS_PER_THREAD * torch.get_num_threads()
        pixels_per_image = normalised.shape[2] * normalised.shape[3]
        batch_size = max(pixels_per_batch // pixels_per_image, 1)

        batches = normalised.to(dtype, memory_format=fast_copy.layout).split(batch_size)
        embeddings = [fast_copy.module(batch) for batch in batches]
        return torch.cat(embeddings).float()


def has_bfloat16() -> bool:
    """Return whether this CPU computes in bfloat16. Emulating it is slower than float32."""
    if not hasattr(torch.cpu, "get_capabilities"):  # Older versions of torch do not say.
        return False
    return bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def resolve_precision(precision: str) -> str:
    """Return the precision for embedding, with "auto" replaced by the faster one on this CPU."""
    if precision != "auto":
        return precision
    if has_bfloat16():
        return "bfloat16"
    return "float32"


class _FastCopy(NamedTuple):
    """A copy of a backbone that is made for speed.

    Attributes:
        module: The copy.
        layout: The memory format in which it takes images.
        dtype: The precision of its weights.
        checksums: The ``_checksums`` of the original backbone when the copy was made.
    """

    module: nn.Module
    layout: torch.memory_format
    dtype: torch.dtype
    checksums: list[float]


#: Each network's fast copy, which lives as long as the network and is no part of its state.
_FAST_COPIES: WeakKeyDictionary[Network, _FastCopy] = WeakKeyDictionary()


def _get_fast_copy(network: Network, image_shape: torch.Size, dtype: torch.dtype) -> _FastCopy:
    """Return the fast copy of a network's backbone. It is made again if the weights changed."""
    checksums = _checksums(network.backbone)
    cached = _FAST_COPIES.get(network)
    if cached is not None and cached.dtype == dtype and cached.checksums == checksums:
        return cached

    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(1, *image_shape, generator=generator)
    # This returns a copy. It is left unfolded if folding would change its output for the noise.
    # The noise has its own generator, so it is always the same and leaves the global one alone.
    module = fold_batch_norm(network.backbone, sample=noise)
    skip_unread_tokens(module, sample=noise)
    module.to(dtype)
    layout = _set_fastest_layout(module, noise, dtype)

    _FAST_COPIES[network] = _FastCopy(module, layout, dtype, checksums)
    return _FAST_COPIES[network]


def _set_fastest_layout(
    module: nn.Module, sample: Tensor, dtype: torch.dtype
) -> torch.memory_format:
    """Put the module's channels last if it still runs that way, and return its layout."""
    try:
        module.to(memory_format=torch.channels_last)  # type: ignore[call-overload]
        module(sample.to(dtype, memory_format=torch.channels_last))
    except (RuntimeError, InputError):  # Its code takes views that need the usual layout.
        module.to(memory_format=torch.contiguous_format)  # type: ignore[call-overload]
        return torch.contiguous_format
    return torch.channels_last


def _checksums(module: nn.Module) -> list[float]:
    """Return the sum of each parameter's first values, as a cheap sign of changed weights."""
    checksums = []
    for parameter in module.parameters():
        first_values = parameter.detach().flatten()[:_CHECKSUM_VALUES]
        checksums.append(float(first_values.sum()))
    return checksums
