"""A backbone with a head, as a transformers causal language model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import CompileConfig, GenerationConfig, GenerationMixin
from transformers.utils import ModelOutput, can_return_tuple

from fastweights.layers import MemoryTrace
from fastweights.layers._decoding import array, project
from fastweights.models._backbone import Backbone
from fastweights.models._cache import MemoryCache

_STEP_ARGUMENTS = {"cache", "use_cache", "logits_to_keep"}


@dataclass
class Output(ModelOutput):
    """The result of a forward pass. A field that was not asked for is None.

    Attributes:
        loss: the mean next-token loss.
        logits: `[batch, time, vocab_size]`.
        cache: pass it to the next call to go on with the stream.
        hidden_states: `[batch, time, hidden_size]` before each block, then after the final norm.
        traces: a `MemoryTrace` for each block that has a memory.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: MemoryCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    traces: tuple[MemoryTrace, ...] | None = None


class CausalLM(Backbone, GenerationMixin):
    """Embeddings, blocks that carry a state, and a language-model head."""

    base_model_prefix = "model"
    _backbone_class: ClassVar[type[Backbone]]
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    def _add_head(self) -> None:
        self.lm_head = nn.Linear(self.config.hidden_size, self.config.vocab_size, bias=False)

    @property
    def model(self) -> Backbone:
        """This model without its head, as `base_model` is. It shares all of its modules.

        It is no submodule, as that would rename the parameters in every checkpoint and PEFT adapter.
        """
        return self._backbone_class._inside(self)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        cache: MemoryCache | None = None,
        use_cache: bool | None = None,
        *,
        position_ids: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        output_traces: bool = False,
        **kwargs: Any,
    ) -> Output:
        """Reads tokens, learning as it goes, and predicts each next one.

        Args:
            input_ids: `[batch, time]`; or give `inputs_embeds`, `[batch, time, hidden_size]`.
            attention_mask: 1 for real tokens. `[batch, time]`, or with the cache's columns before those.
            cache: from an earlier call, to go on with its stream. It is not changed.
            use_cache: return the new cache. The default is the config's.
            position_ids: `[batch, time]`. A 0 starts a new document; no other value matters.
            labels: `[batch, time]`, unshifted; −100 is left out of the loss.
            logits_to_keep: compute logits for this many last tokens, or at these `[n]` times. 0 is all.
            kwargs: `cu_seqlens`, `cu_seq_lens_q` or `seq_idx` mark packed documents. The rest go to the loss.
        """
        inputs = input_ids, inputs_embeds, attention_mask, position_ids
        x, *others = self._read(*inputs, cache, use_cache, output_hidden_states, output_traces, kwargs)
        if isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim:
            x = x[:, logits_to_keep]
        elif logits_to_keep < 0:
            raise ValueError(f"logits_to_keep must be 0 or more, got {logits_to_keep}")
        elif x.shape[1] > 1:
            x = x[:, -logits_to_keep:]
        logits = torch.from_numpy(project(self.lm_head, array(x))) if self._fuses(x) else self.lm_head(x)
        loss = (
            None if labels is None else self.loss_function(logits, labels, self.config.vocab_size, **kwargs)
        )
        return Output(loss, logits, *others)

    def prepare_inputs_for_generation(
        self,
        input_ids: Tensor,
        next_sequence_length: int | None = None,
        inputs_embeds: Tensor | None = None,  # `generate` looks for this name.
        **kwargs: Any,
    ) -> dict[str, Any]:
        # `generate` skips as many ids as the cache has read. With none left, it would read some twice.
        if next_sequence_length is not None and next_sequence_length < 1:
            raise ValueError(
                f"generate got no token beyond the {kwargs['cache'].get_seq_length()} that the cache has "
                "read; give the whole text, or the new tokens with an attention_mask for the whole text"
            )
        # A decoded token has only these arguments, and the inherited method takes long to find that out.
        if next_sequence_length == 1 and inputs_embeds is None and kwargs.keys() <= _STEP_ARGUMENTS:
            # A copy, as a compiled step would notice the strides of a view growing with the text.
            last = input_ids[:, -1:].to(self.device, memory_format=torch.contiguous_format, copy=True)
            return {"input_ids": last, **kwargs}
        inherited: Any = super().prepare_inputs_for_generation
        return inherited(input_ids, next_sequence_length, inputs_embeds=inputs_embeds, **kwargs)

    def _update_model_kwargs_for_generation(
        self, outputs: ModelOutput, model_kwargs: dict[str, Any], *args: Any, **kwargs: Any
    ) -> dict[str, Any]:
        if "cache" in outputs:
            # The cache knows the prompt's padding and documents, and a generated token is real and starts
            # none. Without these two, a step has inputs of one shape, and need not look at their values.
            model_kwargs.pop("attention_mask", None)
            model_kwargs.pop("position_ids", None)
        return super()._update_model_kwargs_for_generation(outputs, model_kwargs, *args, **kwargs)

    def _valid_auto_compile_criteria(
        self, model_kwargs: dict[str, Any], generation_config: GenerationConfig
    ) -> bool:
        """`generate` compiles when it is given a `compile_config`, on any device, and never unasked."""
        return generation_config.compile_config is not None and not generation_config.disable_compile

    def get_compiled_call(self, compile_config: CompileConfig | None) -> Callable[..., Any]:
        """The model, with its decoding step compiled. A prompt's shapes vary, so it runs as it is."""
        compiled = super().get_compiled_call(compile_config)

        def call(**inputs: Any) -> Any:
            ids, cache = inputs.get("input_ids"), inputs.get("cache")
            if ids is None or ids.shape[1] != 1 or cache is None or not cache._content.blocks:
                return self(**inputs)
            output = compiled(**inputs)
            if ids.is_cuda and "cache" in output:  # A CUDA graph's next run overwrites what it returned.
                output["cache"] = MemoryCache._holding(output["cache"]._content._map(Tensor.clone))
            return output

        return call

    @classmethod
    def _supports_default_dynamic_cache(cls) -> bool:
        return False
