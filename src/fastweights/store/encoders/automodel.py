"""An encoder of any architecture, through transformers. It has the interface of `bert.Bert`."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer


class AutoEncoder:
    def __init__(self, name: str) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self._tokenizer.padding_side = "right"  # Or a text's positions would depend on its batch.
        model = AutoModel.from_pretrained(name, trust_remote_code=False, use_safetensors=True)
        self._model = model.float().eval()
        positions = getattr(model.config, "max_position_embeddings", 0)
        # RoBERTa and MPNet count their positions from after the padding's index.
        unused = getattr(getattr(model, "embeddings", None), "padding_idx", -1) + 1
        usable = positions - unused if positions > 0 else 512
        self.most_tokens = int(min(self._tokenizer.model_max_length, usable))

    @torch.inference_mode()
    def states(self, texts: list[str], longest: int) -> list[np.ndarray]:
        longest = min(longest, self.most_tokens)
        batch = self._tokenizer(texts, padding=True, truncation=True, max_length=longest, return_tensors="pt")
        states = self._model(**batch).last_hidden_state.float().numpy()
        return [each[:length] for each, length in zip(states, batch.attention_mask.sum(1), strict=True)]

    def prompt_length(self, prompt: str) -> int:
        ids = self._tokenizer(prompt).input_ids
        return len(ids) - (ids[-1] in self._tokenizer.all_special_ids)
