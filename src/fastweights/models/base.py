"""What Titans and Hope share as transformers models.

A `Backbone` is embeddings, a stack of blocks and perhaps an error memory, with all their states in one
`MemoryCache`. `CausalLM` adds the head, the loss and what `generate` needs. Both have one `forward`.
"""

import shutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, GenerationMixin, PreTrainedModel
from transformers.initialization import copy_ as copy_unless_loaded
from transformers.utils import CONFIG_NAME, ModelOutput, can_return_tuple

from fastweights.layers import ContinuumTrace, ErrorMemory, MemoryTrace, NeuralMemory
from fastweights.layers.base import FastWeightLayer, with_same_writes, wrap_checkpointing
from fastweights.layers.error_memory import Inputs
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
_BODY = ("embed_tokens", "layers", "norm", "error_memory")  # a model's modules, but for its head
_STEP_ARGUMENTS = {"cache", "use_cache", "logits_to_keep"}


@dataclass
class Output(ModelOutput):
    """The result of a forward pass. A field that was not asked for is None.

    Attributes:
        loss: the mean next-token loss.
        logits: `[batch, time, vocab_size]`.
        last_hidden_state: `[batch, time, hidden_size]`, from a model without a head.
        cache: pass it to the next call to go on with the stream.
        hidden_states: `[batch, time, hidden_size]` before each block, then as the head gets it.
        traces: a `MemoryTrace` for each block that has a memory. With `output_traces="levels"`, a
            `ContinuumTrace` for each that has a continuum.
    """

    loss: Tensor | None = None
    logits: Tensor | None = None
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
        names = (name for name in config._settings() if not name.endswith("_token_id"))
        # The settings that give a cache its meaning.
        self._architecture_names = [name for name in names if name not in _ONLY_FOR_RUNNING]
        self._identity = Identity()
        dim = config.hidden_size
        self.embed_tokens = nn.Embedding(config.vocab_size, dim)
        self.layers = nn.ModuleList(blocks)
        self.norm = RMSNorm(dim)
        self.error_memory = None
        if key_size := config.error_memory_size:
            self.error_memory = ErrorMemory(dim, key_size, config.chunk_size, writes=config.memory_writes)
        if isinstance(self, CausalLM):
            self.lm_head = nn.Linear(dim, config.vocab_size, bias=False)
        self._follow_config()
        self.post_init()

    def __setattr__(self, name: str, value: Any) -> None:
        """In `CausalLM.model`, a module that is assigned also goes to the whole model."""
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
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        output_hidden_states: bool | None = None,
        output_traces: Traced = False,
        **kwargs: Any,
    ) -> Output:
        """Reads tokens, learning as it goes. A model with a head also predicts each next one.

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
        _check_arguments(input_ids, inputs_embeds, output_traces, kwargs)
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        batch, time, _ = x.shape
        self._follow_config()
        settings = vars(self.config)
        use_cache = settings["use_cache"] if use_cache is None else use_cache
        if output_hidden_states is None:
            output_hidden_states = self.config.output_hidden_states
        architecture = {name: settings[name] for name in self._architecture_names}
        earlier = open_cache(cache, architecture, batch)
        provenance = self._provenance(earlier.provenance, x, use_cache)
        mask, reset = mask_and_reset(x, attention_mask, position_ids, earlier, kwargs)

        call = Call(mask, reset, output_traces, self._backend)
        dispatched = is_dispatched(vars(self).get("_whole", self))
        x = embeddings = zero_padding(x, mask)
        hidden_states, old_states, states, traces = [], iter(earlier.blocks), [], []
        with workload.one_call():
            for block in self.layers:
                if output_hidden_states:
                    hidden_states.append(x)
                with weights_loaded(block) if dispatched else nullcontext():
                    x, state, trace = block(x, next(old_states, None), embeddings, call)
                states.append(state)
                if isinstance(trace, ContinuumTrace if output_traces == "levels" else MemoryTrace):
                    traces.append(trace)
            x, logits = normed(self.norm, x, self._backend), None
            if (errors := self.error_memory) is not None:
                # Whoever gets the hidden states may want their gradient, which the memory's logits skip.
                head = None if output_hidden_states else self._head_for_errors(time, logits_to_keep)
                with weights_loaded(self.embed_tokens, errors) if dispatched else nullcontext():
                    inputs, table = Inputs(x, embeddings, mask, reset), self.embed_tokens.weight.to(x.device)
                    added, state, logits = errors._before(head, inputs, next(old_states, None), table)
                x, states = x + added, [*states, state]

        rows = earlier.rows if earlier.blocks else torch.empty(batch, 0)
        content = CacheContent(tuple(states), rows, earlier.columns + time, architecture, provenance)
        if use_cache and (time > 1 or torch.compiler.is_compiling()):
            content = content._dense()  # A compiled step would compile again for a cache with other strides.
        return Output(
            *self._predict(x, logits, logits_to_keep, labels, kwargs),
            MemoryCache._holding(content) if use_cache else None,
            (*hidden_states, x) if output_hidden_states else None,
            tuple(traces) if output_traces else None,
        )

    def _head_for_errors(self, time: int, logits_to_keep: int | Tensor) -> nn.Module | None:
        """The error memory computes all logits anyway. This is the head, if those may be its output."""
        return None

    def _predict(self, x: Tensor, logits: Any, keep: Any, labels: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        """The first three fields of `Output`. `logits` is None unless the error memory has made them."""
        if labels is not None:
            raise ValueError(f"a model without a head takes no labels; use {self.config._family}ForCausalLM")
        return None, None, x

    def _provenance(self, earlier: Provenance | None, x: Tensor, use_cache: bool) -> Provenance | None:
        """The new cache's provenance, if any. Raises if the `earlier` cache is from other weights."""
        is_own = earlier is not None and earlier.maker == self._identity.name
        if is_own and x.shape[1] == 1:  # Sampling the weights at every token would slow decoding.
            return earlier
        if not use_cache and (is_own or earlier is None):
            return None
        modules = filter(None, [getattr(self, name) for name in _BODY])
        parameters = (parameter for module in modules for parameter in module.parameters())
        return Provenance.of(self._identity, parameters, x.device, earlier)

    def _set_gradient_checkpointing(self, *args: Any, **kwargs: Any) -> None:
        super()._set_gradient_checkpointing(*args, **kwargs)
        memories = (module for module in self.modules() if isinstance(module, NeuralMemory))
        if getattr(self.config, "custom_memory", None) or not all(m._update.is_built_in for m in memories):
            wrap_checkpointing(self, checkpoint_reentrantly)
        wrap_checkpointing(self, with_same_writes)  # `writes_disabled` may be given only a part of a block.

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
                    copy_unless_loaded(parameter, value)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoModel") -> None:
        """Does nothing, like `Config.register_for_auto_class`."""


def _check_arguments(ids: Tensor | None, embeddings: Tensor | None, traced: Traced, kwargs: Any) -> None:
    for name, message in _OTHER_NAMES.items():
        if kwargs.get(name) is not None:
            raise ValueError(message)
    if isinstance(traced, str) and traced != "levels":
        raise ValueError(f'output_traces must be True, False or "levels", got {traced!r}')
    if ids is not None and embeddings is None:
        shape = ids.shape
    elif ids is None and embeddings is not None:
        shape = embeddings.shape[:-1]
    else:
        raise ValueError("give either input_ids or inputs_embeds")
    if len(shape) != 2 or not shape[0] or not shape[1]:
        raise ValueError(f"input_ids must be [batch, time] with at least one token, got {list(shape)}")


class CausalLM(Backbone, GenerationMixin):
    """Embeddings, blocks that carry a state, and a language-model head."""

    base_model_prefix = "model"
    _loss_function = staticmethod(next_token_loss)
    _backbone_class: ClassVar[type[Backbone]]
    _tied_weights_keys = {"lm_head.weight": "embed_tokens.weight"}  # noqa: RUF012

    @property
    def model(self) -> Backbone:
        """This model without its head, as `base_model` is. It shares all of its modules.

        It is no submodule, as that would rename the parameters in every checkpoint and PEFT adapter.
        """
        self._follow_config()
        part = self._backbone_class.__new__(self._backbone_class)
        PreTrainedModel.__init__(part, self.config)
        for name in (*_BODY, "training", "_backend", "_architecture_names", "_identity"):
            setattr(part, name, getattr(self, name))
        vars(part).update(_whole=self, all_tied_weights_keys={})
        return part

    def _head_for_errors(self, time: int, logits_to_keep: int | Tensor) -> nn.Module | None:
        if not isinstance(logits_to_keep, int):
            return None
        # Without gradients, making all of a prompt's logits inside the memory would raise the peak of memory.
        return self.lm_head if time == 1 or (torch.is_grad_enabled() and not logits_to_keep) else None

    def _predict(self, x: Tensor, logits: Any, keep: Any, labels: Any, kwargs: Any) -> tuple[Any, Any, Any]:
        if isinstance(keep, Tensor) and keep.ndim:
            x = x[:, keep]
        elif keep < 0:
            raise ValueError(f"logits_to_keep must be 0 or more, got {keep}")
        elif x.shape[1] > 1:
            x = x[:, -keep:]
        logits = project(self.lm_head, x, self._backend) if logits is None else logits
        if labels is None:
            return None, logits, None
        return self.loss_function(logits, labels, self.config.vocab_size, **kwargs), logits, None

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

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: Any) -> bool:
        """`generate` compiles when it is given a `compile_config`, on any device, and never unasked."""
        return generation_config.compile_config is not None and not generation_config.disable_compile

    def get_compiled_call(self, compile_config: Any) -> Callable[..., Any]:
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
