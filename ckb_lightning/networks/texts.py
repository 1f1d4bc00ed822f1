"""The backbone, or feature extractor, for texts: a Hugging Face encoder with its tokeniser.

The tokeniser and its settings are kept as plain data in the backbone's *description*, so that a
checkpoint rebuilds them without a download.
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.schema import TEXT_BYTES

if TYPE_CHECKING:
    from tokenizers import Encoding, Tokenizer

#: A text is cut at this many tokens, as the cost of attention grows with the square of the length.
_MAX_TOKENS = 512
#: RoBERTa cannot use this many of its position embeddings for tokens. They are subtracted for any
#: encoder that declares no length of its own.
_RESERVED_POSITIONS = 2
#: The number of texts that go through the encoder at a time.
_TEXTS_PER_PASS = 8
#: If more than this fraction of a pass's tokens is unknown, there is a warning about the language.
_MAX_UNKNOWN_TOKEN_FRACTION = 0.2
#: The poolings other than the mean, each with its flag in a sentence-transformers configuration.
_POOLING_FLAGS = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class TextEncoder(nn.Module):
    """Embeds each text as the encoder's pooled last states, scaled to a root mean square of 1.

    If the texts come from a table, its other columns follow the embedding unchanged.

    Args:
        model: A transformers model that takes ``input_ids``.
        description: The backbone's description, with the entries from ``describe_tokenizer``.
    """

    def __init__(self, model: nn.Module, description: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        super().__init__()
        self.model = model
        self.padding = description["padding"]  # The id of the padding token.
        self.closing_padding = description.get("closing_padding", 0)
        self.max_tokens = description["tokens"]
        self.tokenizer = Tokenizer.from_str(description["tokenizer"])
        self.pooling = description.get("pooling", "mean")

    def forward(self, inputs: Tensor | Sequence[Tensor]) -> Tensor:
        """Return the embeddings, (rows, width + columns).

        Args:
            inputs: A uint8 tensor, as the package's readers give it. Each row holds ``TEXT_BYTES``
                bytes of UTF-8 that are padded with zeros, and then the bytes of the columns as
                float32. An exported model has no tokeniser inside it, and so passes token ids
                (rows, tokens), or a pair of those and the columns.
        """
        if not isinstance(inputs, Tensor):
            token_ids, columns = inputs[0], inputs[1]
            return torch.cat([self._embed_tokens(token_ids), columns], 1)
        if inputs.dtype != torch.uint8:
            return self._embed_tokens(inputs)

        embeddings = self._embed_bytes(inputs[:, :TEXT_BYTES])
        column_bytes = inputs[:, TEXT_BYTES:]
        if column_bytes.numel() == 0:
            return embeddings
        return torch.cat([embeddings, column_bytes.view(torch.float32)], 1)

    def _embed_bytes(self, texts: Tensor) -> Tensor:
        """Embed texts in groups of similar length, which need little padding."""
        by_length = texts.count_nonzero(1).argsort()
        groups = []
        for rows in by_length.split(_TEXTS_PER_PASS):
            token_ids = self.tokenize(texts[rows])
            groups.append(self._embed_tokens(token_ids))
        # Sorting a permutation gives its inverse.
        original_order = by_length.argsort()
        return torch.cat(groups)[original_order]

    def _embed_tokens(self, token_ids: Tensor) -> Tensor:
        is_token = self._is_within_text(token_ids)
        output = self.model(input_ids=token_ids, attention_mask=is_token.long())
        pooled = self._pool(output.last_hidden_state, is_token)
        mean_square = pooled.square().mean(1, keepdim=True)
        # The tiny term keeps a vector of zeros from becoming NaN.
        return pooled * (mean_square + 1e-24).rsqrt()

    def _is_within_text(self, token_ids: Tensor) -> Tensor:
        """Return which positions of texts that are padded on the right lie within their length.

        A text may itself hold the padding token, and some tokenisers close every text with it.
        """
        is_other_token = token_ids != self.padding
        positions = torch.ones_like(token_ids).cumsum(1)  # They count from 1.
        last_other_token = (positions * is_other_token).amax(1, keepdim=True)
        lengths = last_other_token + self.closing_padding
        return positions <= lengths

    def _pool(self, states: Tensor, is_token: Tensor) -> Tensor:
        """Reduce states (rows, tokens, width) to (rows, width), leaving out the padding."""
        if self.pooling == "cls":
            return states[:, 0]
        if self.pooling == "max":
            return states.masked_fill(~is_token[..., None], -torch.inf).amax(1)
        if self.pooling == "lasttoken":
            n_tokens = is_token.sum(1, keepdim=True)
            is_last_token = is_token & (is_token.cumsum(1) == n_tokens)
            return (states * is_last_token[..., None]).sum(1)
        # The result is rescaled afterwards, so the sum serves for the mean.
        return (states * is_token[..., None]).sum(1)

    def tokenize(self, text_bytes: Tensor) -> Tensor:
        """Return the padded token ids (rows, tokens) of texts that are given as bytes."""
        texts = []
        for row in text_bytes.cpu().numpy():
            # The bytes may have been cut within a character.
            texts.append(row.tobytes().rstrip(b"\0").decode(errors="ignore"))

        encodings = self.tokenizer.encode_batch(texts)
        self._warn_of_lost_text(encodings)

        token_ids = [torch.tensor(encoding.ids) for encoding in encodings]
        padded = pad_sequence(token_ids, batch_first=True, padding_value=self.padding)
        return padded.to(text_bytes.device)

    def _warn_of_lost_text(self, encodings: "list[Encoding]") -> None:
        """Warn if a text was cut, or if many tokens are outside the tokeniser's vocabulary."""
        if any(encoding.overflowing for encoding in encodings):
            warn(f"Some texts are longer than {self.max_tokens} tokens, and are cut there.")

        n_tokens = sum(len(encoding) for encoding in encodings)
        n_unknown = sum(encoding.tokens.count("[UNK]") for encoding in encodings)
        if n_unknown > _MAX_UNKNOWN_TOKEN_FRACTION * n_tokens:
            warn(
                "The encoder does not know the language of some texts. Fit again with "
                "--config multilingual."
            )


def describe_tokenizer(transformers: ModuleType, name: str, config: Any) -> dict[str, Any]:
    """Return a text model's tokeniser as plain data.

    A model may come with files for the library sentence-transformers, which declare a text's
    greatest length, a prompt to put before it, and the pooling. The result follows those files.

    Args:
        transformers: The package of that name, which is optional and so is imported by the caller.
        name: The model's repository on the hub, or its folder.
        config: The model's configuration.

    Returns:
        The ``tokenizer`` as JSON, the maximum number of ``tokens``, the id of the ``padding``
        token, and the ``pooling`` unless it is the mean. If the tokeniser ends each text with
        padding tokens, ``closing_padding`` is their number.

    Raises:
        InputError: If the model is no plain text encoder, or has no tokeniser.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.is_fast or tokenizer.pad_token_id is None or config.is_encoder_decoder:
        raise InputError(
            f"'{name}' is not a plain text encoder. Use one such as intfloat/e5-small-v2."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"'{name}' has no tokeniser. Save it there with the tokeniser's save_pretrained."
        )

    max_tokens = _declared_max_tokens(transformers, name, config)
    backend = tokenizer.backend_tokenizer
    # ``TextEncoder`` pads the token ids itself.
    backend.no_padding()
    backend.enable_truncation(max_tokens)
    if prompt := _declared_prompt(transformers, name):
        _prepend_prompt(backend, prompt)

    # The round trip changes only the JSON's spacing and escapes. That exact text is part of the
    # name of the cache of embeddings, so without it the users' caches would no longer be found.
    tokenizer_json = json.dumps(json.loads(backend.to_str()))
    description = {"tokenizer": tokenizer_json, "tokens": max_tokens}
    if pooling := _declared_pooling(transformers, name):
        description["pooling"] = pooling
    description["padding"] = tokenizer.pad_token_id
    if closing_padding := _count_closing_padding(backend, tokenizer.pad_token_id):
        description["closing_padding"] = closing_padding
    return description


def _count_closing_padding(tokenizer: "Tokenizer", padding: int) -> int:
    """Return how many padding tokens the tokeniser itself puts at the end of a text."""
    encoding = tokenizer.encode("a")
    count = 0
    for token_id, is_added in zip(encoding.ids, encoding.special_tokens_mask, strict=True):
        if is_added and token_id == padding:
            count += 1
        else:
            count = 0
    return count


def _declared_max_tokens(transformers: ModuleType, name: str, config: Any) -> int:
    """Return the length that the model declares or its positions allow, up to our own limit."""
    settings = _read_model_file(transformers, name, "sentence_bert_config.json")
    if settings.get("max_seq_length"):
        return min(settings["max_seq_length"], _MAX_TOKENS)
    if hasattr(config, "max_position_embeddings"):
        return min(config.max_position_embeddings - _RESERVED_POSITIONS, _MAX_TOKENS)
    return _MAX_TOKENS


def _declared_prompt(transformers: ModuleType, name: str) -> str | None:
    """Return the text that the model expects before each input, or None if there is none."""
    settings = _read_model_file(transformers, name, "config_sentence_transformers.json")
    prompts = settings.get("prompts") or {}
    default_name = settings.get("default_prompt_name")
    if default_name in prompts:
        return prompts[default_name]

    # The E5 models give their prompt only on their model cards.
    if re.search(r"(^|[/-])e5-(small|base|large)", name):
        return "query: "
    return None


def _declared_pooling(transformers: ModuleType, name: str) -> str | None:
    """Return the model's pooling, or None for the mean.

    If the model declares several, the last of them in ``_POOLING_FLAGS`` counts.
    """
    settings = _read_model_file(transformers, name, "1_Pooling/config.json")
    for pooling, flag in reversed(_POOLING_FLAGS.items()):
        if settings.get(flag) or settings.get("pooling_mode") == pooling:
            return pooling
    return None


def _prepend_prompt(tokenizer: "Tokenizer", prompt: str) -> None:
    """Make the tokeniser itself put the prompt before each text, so that it is saved with it."""
    from tokenizers import normalizers

    steps = [normalizers.Prepend(prompt)]
    if tokenizer.normalizer is not None:
        steps.append(tokenizer.normalizer)
    tokenizer.normalizer = normalizers.Sequence(steps)


def _read_model_file(transformers: ModuleType, name: str, file_name: str) -> dict[str, Any]:
    """Return the content of one of a model's JSON files, or {} if it has no such file."""
    try:
        path = Path(transformers.utils.cached_file(name, file_name))
        return json.loads(path.read_text("utf-8"))
    except (OSError, TypeError):  # ``cached_file`` raises, or gives None, which ``Path`` refuses.
        return {}
