"""What Titans and Hope share as transformers models.

A `Backbone` is embeddings, a stack of blocks and perhaps an error memory, with all their states in one
`MemoryCache`. `CausalLM` adds the head, the loss and what `generate` needs.
"""

import shutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    CompileConfig,
    GenerationConfig,
    GenerationMixin,
    PreTrainedModel,
    initialization,
)
from transformers.utils import CONFIG_NAME, ModelOutput, can_return_tuple

from fastweights.layers import ContinuumTrace, ErrorMemory, MemoryTrace, NeuralMemory
from fastweights.layers.base import FastWeightLayer, repeat_writes_in_backward
from fastweights.layers.functional import FollowsBackend, normed, project
from fastweights.layers.norm import RMSNorm
from fastweights.models.backend import set_backend
from fastweights.models.blocks import Block, Call, Traced
from fastweights.models.cache import CacheContent, MemoryCache, open_cache
from fastweights.models.config import Config
from fastweights.models.offloading import is_dispatched, weights_loaded
from fastweights.models.packing import mask_and_reset
from fastweights.models.provenance import Identity, Provenance
from fastweights.models.user_parts import UserMixer, checkpoint_reentrantly
from fastweights.ops import workload
from fastweights.ops.backends import Backend
from fastweights.ops.layout import zero_padding
from fastweights.ops.losses import next_token_loss

_ONLY_FOR_RUNNING = ("use_cache", "memory_writes", "memory_backend", "format_version")
# What other models and our layers call these arguments. `**kwargs` would drop them in silence.
_OTHER_NAMES = {
    "past_key_values": "this model's state is called cache, not past_key_values; pass cache=output.cache",
    "state": "this model's state is called cache; pass cache=output.cache",
    "mask": "this model's mask is called attention_mask; pass attention_mask=mask",
    "reset": "this model starts a document where position_ids is 0; pass position_ids=(~reset).long()",
}
_STEP_ARGUMENTS = {"cache", "use_cache", "logits_to_keep"}


@dataclass
class Output(ModelOutput):
    """The result of a forward pass. A field that was not asked for is None.

    Attributes:
        loss: the mean next-token loss.
        logits: `[batch, time, vocab_size]`.
        cache: pass it to the next call to go on with the stream.
        hidden_states: `[batch, time, hidden_size]` before each block, then as the head gets it.
        traces: a `MemoryTrace` for each block that has a memory. With `output_traces="levels"`, a
            `ContinuumTrace` for each that has a continuum.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
    cache: MemoryCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    traces: tuple[Any, ...] | None = None


@dataclass
class BackboneOutput(ModelOutput):
    """`last_hidden_state` is `[batch, time, hidden_size]`. The rest is as in a language model's output."""

    last_hidden_state: Tensor | None = None
    cache: MemoryCache | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    traces: tuple[Any, ...] | None = None


class Backbone(PreTrainedModel, FollowsBackend):
    """A model without its language-model head. Its parameters have the same names with the head."""

    config: Config
    supports_gradient_checkpointing = True

    def __init__(self, config: Config, blocks: Iterable[Block]) -> None:
        super().__init__(config)
        self._architecture_names = [  # the settings that give a cache its meaning
            name
            for name in config._settings()
            if name not in _ONLY_FOR_RUNNING and not name.endswith("_token_id")
        ]
        self._identity = Identity()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(config.hidden_size)
        self.error_memory = None
        if size := config.error_memory_size:
            self.error_memory = ErrorMemory(
                config.hidden_size, size, config.chunk_size, writes=config.memory_writes
            )
        self._add_head()
        self._follow_config()
        self.post_init()

    def _add_head(self) -> None:
        pass

    @classmethod
    def _inside(cls, whole: "Backbone") -> Self:
        """A backbone on the modules of `whole`. A module that is assigned to it is assigned to both."""
        whole._follow_config()
        part = cls.__new__(cls)
        PreTrainedModel.__init__(part, whole.config)
        part.embed_tokens, part.layers, part.norm = whole.embed_tokens, whole.layers, whole.norm
        part.error_memory = whole.error_memory
        shared = "training", "_backend", "_architecture_names", "_identity"
        vars(part).update(
            {name: getattr(whole, name) for name in shared}, _whole=whole, all_tied_weights_keys={}
        )
        return part

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and "_whole" in vars(self):
            setattr(self._whole, name, value)

    @property
    def memory_backend(self) -> Backend:
        """How every memory runs, as in `ops.memory_scan`. Setting it leaves earlier caches valid."""
        return self.config.memory_backend

    @memory_backend.setter
    def memory_backend(self, backend: Backend) -> None:
        set_backend(self, backend)
        self.config.memory_backend = backend

    def _follow_config(self) -> None:
        if self.config.memory_backend != self._backend:
            self.memory_backend = self.config.memory_backend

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
        output_hidden_states: bool | None = None,
        output_traces: Traced = False,
        **kwargs: Any,
    ) -> BackboneOutput:
        """Reads tokens, learning as it goes. The arguments are those of the model with the head."""
        if kwargs.get("labels") is not None:
            raise ValueError(f"a model without a head takes no labels; use {self.config._family}ForCausalLM")
        inputs = input_ids, inputs_embeds, attention_mask, position_ids
        _, *fields = self._read(*inputs, cache, use_cache, output_hidden_states, output_traces, kwargs, None)
        return BackboneOutput(*fields)

    def _read(
        self,
        input_ids: Tensor | None,
        inputs_embeds: Tensor | None,
        attention_mask: Tensor | None,
        position_ids: Tensor | None,
        cache: MemoryCache | None,
        use_cache: bool | None,
        output_hidden_states: bool | None,
        output_traces: Traced,
        kwargs: dict[str, Any],
        head: nn.Module | None,
    ) -> tuple[Any, ...]:
        """All the logits of `head` if an error memory has made them, and the fields of `BackboneOutput`."""
        for name, message in _OTHER_NAMES.items():
            if kwargs.get(name) is not None:
                raise ValueError(message)
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("give either input_ids or inputs_embeds")
        if isinstance(output_traces, str) and output_traces != "levels":
            raise ValueError(f'output_traces must be True, False or "levels", got {output_traces!r}')
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        if x.ndim != 3 or not x.shape[0] or not x.shape[1]:
            raise ValueError(
                f"input_ids must be [batch, time] with at least one token, got {list(x.shape[:-1])}"
            )
        batch, time, _ = x.shape
        self._follow_config()
        settings = vars(self.config)
        architecture = {name: settings[name] for name in self._architecture_names}
        earlier = open_cache(cache, architecture, batch)
        use_cache = self.config.use_cache if use_cache is None else use_cache
        provenance = self._provenance(earlier.provenance, x, use_cache)
        mask, reset = mask_and_reset(x, attention_mask, position_ids, earlier, kwargs)
        call = Call(mask, reset, output_traces, self._backend)
        x = embeddings = zero_padding(x, mask)

        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        dispatched = is_dispatched(vars(self).get("_whole", self))
        hidden_states, new_states, traces = [], [], []
        states = iter(earlier.blocks)
        with workload.one_call():
            for block in self.layers:
                if output_hidden_states:
                    hidden_states.append(x)
                with weights_loaded(block) if dispatched else nullcontext():
                    x, state, trace = block(x, next(states, None), embeddings, call)
                new_states.append(state)
                if isinstance(trace, ContinuumTrace if output_traces == "levels" else MemoryTrace):
                    traces.append(trace)
            x, logits = normed(self.norm, x, self._backend), None
            if (errors := self.error_memory) is not None:
                with weights_loaded(self.embed_tokens, errors) if dispatched else nullcontext():
                    table = self.embed_tokens.weight.to(x.device)
                    # Whoever gets the hidden states may want their gradient, which such logits would skip.
                    head, state = None if output_hidden_states else head, next(states, None)
                    added, state, logits = errors._before(head, x, state, mask, reset, embeddings, table)
                x = x + added
                new_states.append(state)

        rows = earlier.rows if earlier.blocks else torch.empty(batch, 0)
        content = CacheContent(tuple(new_states), rows, earlier.columns + time, architecture, provenance)
        if use_cache and (time > 1 or torch.compiler.is_compiling()):
            content = content._dense()  # A compiled step would compile again for a cache with other strides.
        return (
            logits,
            x,
            MemoryCache._holding(content) if use_cache else None,
            (*hidden_states, x) if output_hidden_states else None,
            tuple(traces) if output_traces else None,
        )

    def _provenance(self, earlier: Provenance | None, x: Tensor, use_cache: bool) -> Provenance | None:
        """That of the cache which reading `x` makes. Raises if the `earlier` cache is from other weights."""
        is_own = earlier is not None and earlier.maker == self._identity.name
        if is_own and x.shape[1] == 1:  # A decoded token has no time to spare.
            return earlier
        if not use_cache and (is_own or earlier is None):
            return None
        modules = filter(None, (self.embed_tokens, self.layers, self.norm, self.error_memory))
        parameters = (parameter for module in modules for parameter in module.parameters())
        return Provenance.of(self._identity, parameters, x.device, earlier)

    def _set_gradient_checkpointing(
        self,
        enable: bool = True,
        gradient_checkpointing_func: Callable = checkpoint,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        memories = (module for module in self.modules() if isinstance(module, NeuralMemory))
        if getattr(self.config, "custom_memory", None) or not all(m._update.is_built_in for m in memories):
            gradient_checkpointing_func = partial(checkpoint_reentrantly, gradient_checkpointing_func)
        super()._set_gradient_checkpointing(enable, gradient_checkpointing_func, *args, **kwargs)
        repeat_writes_in_backward(self)  # `writes_disabled` may be given only a part of a block.

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._identity.renew()
        super()._load_from_state_dict(*args, **kwargs)

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """As transformers' own. Whoever may read `config.json` may read the weights too."""
        super().save_pretrained(save_directory, *args, **kwargs)
        # safetensors makes files that only their owner can read. Under torchrun, only one process writes.
        if (config := Path(save_directory, CONFIG_NAME)).exists():
            for weights in Path(save_directory).glob("model*.safetensors"):
                shutil.copymode(config, weights)

    @torch.no_grad()
    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, nn.Linear | nn.Embedding):
            nn.init.normal_(module.weight, std=0.5 * module.weight.shape[1] ** -0.5)
            if isinstance(module, nn.Linear) and module.bias is not None:
                nn.init.zeros_(module.bias)
        elif not isinstance(module, FastWeightLayer) and (reset := getattr(module, "reset_parameters", None)):
            reset()

    @torch.no_grad()
    def initialize_weights(self) -> None:
        """Draws every parameter that was not loaded from a checkpoint."""
        super().initialize_weights()
        # These choose values for their submodules' parameters too, so they go after them.
        for kind in (FastWeightLayer, UserMixer):
            for module in self.modules():
                for parameter, value in module._draw_parameters() if isinstance(module, kind) else ():
                    initialization.copy_(parameter, value)  # spares loaded tensors

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Does nothing, like `Config.register_for_auto_class`."""


class CausalLM(Backbone, GenerationMixin):
    """Embeddings, blocks that carry a state, and a language-model head."""

    base_model_prefix = "model"
    _loss_function = staticmethod(next_token_loss)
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
        output_traces: Traced = False,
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
        head = None
        if self.config.error_memory_size and isinstance(logits_to_keep, int):
            is_step = input_ids is not None and input_ids.shape[1:] == (1,)
            # Without gradients, making all the logits inside the memory would raise the peak of memory.
            if is_step or (torch.is_grad_enabled() and not logits_to_keep):
                head = self.lm_head
        logits, x, *others = self._read(
            *inputs, cache, use_cache, output_hidden_states, output_traces, kwargs, head
        )
        if isinstance(logits_to_keep, Tensor) and logits_to_keep.ndim:
            x = x[:, logits_to_keep]
        elif logits_to_keep < 0:
            raise ValueError(f"logits_to_keep must be 0 or more, got {logits_to_keep}")
        elif x.shape[1] > 1:
            x = x[:, -logits_to_keep:]
        if logits is None:
            logits = project(self.lm_head, x, self._backend)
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


def register(config: type[Config], model: type[CausalLM]) -> None:
    """Lets transformers' Auto classes load a model, with its head or without."""
    AutoConfig.register(config.model_type, config)
    AutoModel.register(config, model._backbone_class)
    AutoModelForCausalLM.register(config, model)
