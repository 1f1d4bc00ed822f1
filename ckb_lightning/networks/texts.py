"""A Hugging Face text encoder, with a tokeniser that is kept as plain data."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.core.errors import InputError, warn
from ckb_lightning.core.schema import TEXT_BYTES

#: Attention's cost grows with the square of the length.
MOST_TOKENS = 512


class TextEncoder(nn.Module):
    """The pooled last states at length √width, and then any columns beside the text.

    It takes the bytes of ``TextRows``, or token ids, alone or in a pair with the columns.
    """

    def __init__(self, model: Any, facts: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        super().__init__()
        self.model, self.padding, self.most = model, facts["padding"], facts["tokens"]
        self.tokenizer = Tokenizer.from_str(facts["tokenizer"])
        self.pooling = facts.get("pooling", "mean")

    def forward(self, inputs: Any) -> Tensor:
        if not isinstance(inputs, Tensor):
            return torch.cat([self._pool(inputs[0]), inputs[1]], 1)
        if inputs.dtype != torch.uint8:
            return self._pool(inputs)
        texts, columns = inputs[:, :TEXT_BYTES], inputs[:, TEXT_BYTES:]
        order = texts.count_nonzero(1).argsort()  # Texts of one length need little padding.
        parts = [self._pool(self._tokens(texts[rows])) for rows in order.split(8)]
        found = torch.cat(parts)[order.argsort()]
        return torch.cat([found, columns.view(torch.float32)], 1) if columns.numel() else found

    def _pool(self, ids: Tensor) -> Tensor:
        mask = ids != self.padding
        states = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        if self.pooling == "cls":
            total = states[:, 0]
        elif self.pooling == "max":
            total = states.masked_fill(~mask[..., None], -torch.inf).amax(1)
        elif self.pooling == "lasttoken":
            total = (
                states * (mask & (mask.cumsum(1) == mask.sum(1, keepdim=True)))[..., None]
            ).sum(1)
        else:
            total = (states * mask[..., None]).sum(1)
        return total * (total.square().mean(1, keepdim=True) + 1e-24).rsqrt()

    def _tokens(self, rows: Tensor) -> Tensor:
        texts = [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows.cpu().numpy()]
        found = self.tokenizer.encode_batch(texts)
        if any(text.overflowing for text in found):
            warn(f"Some texts are longer than {self.most} tokens, and are cut there.")
        if sum(text.tokens.count("[UNK]") for text in found) > 0.2 * sum(map(len, found)):
            warn("The encoder does not know the language of some texts. Add --config multilingual.")
        ids = [torch.tensor(text.ids) for text in found]
        return nn.utils.rnn.pad_sequence(ids, True, self.padding).to(rows.device)


def tokenizer_facts(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    """With the pooling, the prompt and the length that a sentence-transformers model declares."""
    from tokenizers import normalizers

    def declared(file: str) -> dict[str, Any]:
        try:
            return json.loads(Path(transformers.utils.cached_file(name, file)).read_text("utf-8"))
        except (OSError, TypeError):  # It has no such file.
            return {}

    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.is_fast or tokenizer.pad_token_id is None or config.is_encoder_decoder:
        raise InputError(
            f"'{name}' is not a plain text encoder. Use one such as intfloat/e5-small-v2."
        )
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(
            f"'{name}' has no tokeniser. Save it there with the tokeniser's save_pretrained."
        )
    positions = getattr(config, "max_position_embeddings", MOST_TOKENS + 2) - 2
    most = declared("sentence_bert_config.json").get("max_seq_length") or positions
    plain, prompts = tokenizer.backend_tokenizer, declared("config_sentence_transformers.json")
    plain.no_padding()
    plain.enable_truncation(most := min(most, MOST_TOKENS))
    # The E5 models give their prompt only on their cards.
    prompt = "query: " if re.search(r"(^|[/-])e5-(small|base|large)", name) else None
    if prompt := (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), prompt):
        steps = [normalizers.Prepend(prompt), *[plain.normalizer] * (plain.normalizer is not None)]
        plain.normalizer = normalizers.Sequence(steps)
    facts = {"tokenizer": json.dumps(json.loads(plain.to_str())), "tokens": most}
    modes = declared("1_Pooling/config.json")
    for mode, key in (("cls", "cls_token"), ("max", "max_tokens"), ("lasttoken", "lasttoken")):
        if modes.get(f"pooling_mode_{key}") or modes.get("pooling_mode") == mode:
            facts["pooling"] = mode
    return facts | {"padding": tokenizer.pad_token_id}
