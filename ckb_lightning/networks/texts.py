"""A Hugging Face text encoder, with a tokeniser that is kept as plain data."""

import json
from typing import Any

import torch
from torch import Tensor, nn

from ckb_lightning.errors import InputError, warn

MOST_TOKENS = 128


class TextEncoder(nn.Module):
    """The mean of the tokens' last states, at length √width. It takes UTF-8 bytes or token ids."""

    def __init__(self, model: Any, facts: dict[str, Any]) -> None:
        from tokenizers import Tokenizer

        super().__init__()
        self.model, self.padding, self.most = model, facts["padding"], facts["tokens"]
        self.tokenizer = Tokenizer.from_str(facts["tokenizer"])

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.uint8:
            return self._pool(inputs)
        order = inputs.count_nonzero(1).argsort()  # Texts of one length need little padding.
        parts = [self._pool(self._tokens(inputs[rows])) for rows in order.split(16)]
        return torch.cat(parts)[order.argsort()]

    def _pool(self, ids: Tensor) -> Tensor:
        mask = ids != self.padding
        states = self.model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        total = (states * mask[..., None]).sum(1)
        return total * (total.square().mean(1, keepdim=True) + 1e-24).rsqrt()

    def _tokens(self, rows: Tensor) -> Tensor:
        texts = [row.tobytes().rstrip(b"\0").decode(errors="ignore") for row in rows.cpu().numpy()]
        found = self.tokenizer.encode_batch(texts)
        if any(text.overflowing for text in found):
            warn(f"Some texts are longer than {self.most} tokens, and are cut there.")
        ids = [torch.tensor(text.ids) for text in found]
        return nn.utils.rnn.pad_sequence(ids, True, self.padding).to(rows.device)


def tokenizer_facts(transformers: Any, name: str, config: Any) -> dict[str, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if not tokenizer.is_fast or tokenizer.pad_token_id is None or config.is_encoder_decoder:
        raise InputError(
            f"'{name}' is not a plain text encoder. Use one such as "
            "sentence-transformers/all-MiniLM-L6-v2."
        )
    most = min(MOST_TOKENS, getattr(config, "max_position_embeddings", MOST_TOKENS + 2) - 2)
    plain = tokenizer.backend_tokenizer
    plain.no_padding()
    plain.enable_truncation(most)
    text = json.dumps(json.loads(plain.to_str()))
    return {"tokenizer": text, "padding": tokenizer.pad_token_id, "tokens": most}
