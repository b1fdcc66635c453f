"""A pretrained model with its memory, as the commands load, train, measure and sample it.

`AdaptedModel` is called as a Titans model is, so one training loop and one set of evaluations serve both. Its
submodules are the branches alone. So optimizers, checkpoints and DDP never see the frozen base.

Where a window cuts the text into segments, nothing but the memory passes from one to the next. If the memory
reads the embeddings, a segment whose logits nobody wants need not go through the base's blocks at all.
Leaving them out is *skimming*, and it changes no result.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from torch import Tensor, nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.common.integrity import ADAPTER_FILE, UNREADABLE, Damaged
from fastweights.layers import MemoryTrace
from fastweights.layers.neural_memory import join_traces
from fastweights.models.base import Output
from fastweights.models.user_code import NO_CODE, UserCode
from fastweights.ops.layout import token_ages
from fastweights.pretrained import anatomy
from fastweights.pretrained.adapter.attach import branches_of, settings_of
from fastweights.pretrained.adapter.calls import INPUTS_KEYWORD, MemoryInputs, MemoryStates
from fastweights.pretrained.adapter.file import BaseIdentity, StoredMemory, holds_adapter
from fastweights.pretrained.adapter.saving import attach_stored, has_weights, stored_form
from fastweights.pretrained.identity import at_commit
from fastweights.pretrained.loading import load_named, load_pretrained, tokenizer_for

_Traces = dict[int, MemoryTrace]


@dataclass(frozen=True)
class AdapterCache:
    """What a stream has read. A call that is given it changes `attention`, so use it only once."""

    states: Mapping[int, Any] = field(default_factory=dict)  # by block
    position: Tensor | int = 0  # `[rows]`, the next token's position in its document
    attention: Any = None  # the base's own cache

    def detach(self) -> "AdapterCache":
        attention = copy(self.attention)
        attention.layers = [copy(layer) for layer in attention.layers]
        for layer in attention.layers:
            if not isinstance(layer, MemoryStates) and layer.is_initialized:
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
        states = {block: state.detach() for block, state in self.states.items()}
        return AdapterCache(states, self.position, attention)


class AdaptedModel(nn.Module):
    """`base` has an attached memory, and is on its device already. `identity` is saved with the memory."""

    base: PreTrainedModel

    def __init__(self, base: PreTrainedModel, identity: BaseIdentity) -> None:
        super().__init__()
        object.__setattr__(self, "base", base.eval())  # An assignment would make it a submodule.
        self.identity, self.settings = identity, settings_of(base)
        self.config, self.generation_config = base.config.get_text_config(), base.generation_config
        self.device, self.dtype, self.window = base.device, base.dtype, self.settings["window"]
        self.position_limit = None if self.window else anatomy.position_limit(base)
        self.skims = self.window is not None and self.settings["source"] == "embeddings"
        self._branches = branches_of(base)
        for branch in self._branches:
            self.add_module(str(branch.block), branch)  # so a tensor has the name that it has in the file
        self.eval()

    @classmethod
    def load(
        cls,
        folder: Path,
        name: str | None,
        device: str,
        dtype: str,
        code: UserCode = NO_CODE,
        flag: str | None = "--base",
    ) -> tuple[Self, PreTrainedTokenizerBase]:
        """The memory in `folder` on its base, and the base's tokenizer.

        The base is where the file says, unless it is given a `name`. `flag` is the option for that, if any.
        """
        code.arguments_for(None)  # refuses any
        if (folder / "adapter_config.json").exists():
            raise InputError(f"{folder} holds a peft adapter too; load both in Python, with load_memory")
        stored = StoredMemory.read(folder)
        identity = stored.base if name is None else stored.base._replace(name=name)
        remedy = f"give its base with {flag}" if flag else "put its base back"
        if not identity.name or (Path(identity.name).is_absolute() and not Path(identity.name).is_dir()):
            raise InputError(f"the base of {folder} is not at {identity.name!r}; {remedy}")
        base, tokenizer = load_named(at_commit(identity.name, identity.commit), device, dtype)
        if not has_weights(base, identity.weights, is_unchanged=True):
            raise InputError(f"the memory in {folder} is not for the weights of {identity.name}; {remedy}")
        try:
            return cls(attach_stored(base, stored, str(folder.resolve())), identity), tokenizer
        except (*UNREADABLE, RuntimeError):  # No hash covers the settings.
            raise Damaged(folder / ADAPTER_FILE, "restore it from a copy") from None

    def save_pretrained(self, folder: Path) -> None:
        """Writes the memory's file, and nothing of the base."""
        stored_form(self.base, self.identity).write(folder)

    def get_output_embeddings(self) -> None:
        """Its head is frozen, and is not among its submodules."""

    def activation_checkpointing_enable(self) -> None:
        self.base.activation_checkpointing_enable()
        self.base.disable_input_require_grads()  # or the backward pass would go on below the lowest memory

    def train(self, mode: bool = True) -> Self:
        """The base's dropout stays off. A block's own mode only says whether it is checkpointed."""
        for block in anatomy.attention_modules(self.base):
            block.training = mode
        return super().train(mode)

    def forward(
        self,
        ids: Tensor,
        cache: AdapterCache | None = None,
        use_cache: bool = False,
        position_ids: Tensor | None = None,
        logits_to_keep: int = 0,
        output_traces: bool = False,
    ) -> Output:
        """Reads `ids` `[rows, time]`. A 0 in `position_ids` starts a document, and no other value matters.

        The logits are float32, for the last `logits_to_keep` tokens, or for all if that is 0.
        """
        cache, keep = cache or AdapterCache(), logits_to_keep or ids.shape[1]
        positions = _positions(ids, ids.shape[1], cache, None if position_ids is None else position_ids == 0)
        skimmed: _Traces | None = {} if output_traces else None
        cache, count = self._skim(ids, positions, ids.shape[1] - keep, cache, skimmed)

        inputs = MemoryInputs(cache.states, {}, {} if output_traces else None)
        argument = anatomy.cache_argument(self.base) or "past_key_values"
        options = {INPUTS_KEYWORD: inputs, argument: cache.attention}
        if anatomy.takes_logits_to_keep(self.base):
            options["logits_to_keep"] = keep
        output = self.base(
            ids[:, count:],
            position_ids=positions[:, count:],
            use_cache=use_cache or cache.attention is not None,
            **options,
        )
        traces = None
        if inputs.traces is not None:
            traces = tuple(join_traces([skimmed[n], x]) if skimmed else x for n, x in inputs.traces.items())
        after: Any = (
            AdapterCache(dict(inputs.after), positions[:, -1] + 1, output[argument]) if use_cache else None
        )
        return Output(logits=output.logits[:, -keep:].float(), cache=after, traces=traces)

    def skim(self, ids: Tensor, cache: AdapterCache | None) -> tuple[AdapterCache, int]:
        """Skims as many of the first `ids` `[rows, time]` as it can. Gives the cache, and that count."""
        cache = cache or AdapterCache()
        return self._skim(ids, _positions(ids, ids.shape[1] + 1, cache), ids.shape[1], cache, None)

    def _skim(
        self, ids: Tensor, positions: Tensor, most: int, cache: AdapterCache, traces: _Traces | None
    ) -> tuple[AdapterCache, int]:
        """Skims up to `most` of `ids`, so that each row's next token starts a segment. Gives that count too.

        `positions` must go at least one token further. The memories' traces are left in `traces`.
        """
        if not (self.skims and self.window):
            return cache, 0
        # The base could not tell the memory that its own first token starts a document, so that is no stop.
        stops = ((positions % self.window == 0) & (positions > 0))[:, : most + 1].all(0).nonzero()
        if not (count := int(stops[-1]) if len(stops) else 0):
            return cache, 0
        embeddings = self.base.get_input_embeddings()(ids[:, :count])
        starts = positions[:, :count] == 0
        inputs = MemoryInputs(cache.states, {}, traces, reset=starts if starts.any() else None)
        for branch in self._branches:
            branch(embeddings, inputs)
        return AdapterCache(inputs.after, positions[:, count]), count


def _positions(ids: Tensor, time: int, cache: AdapterCache, starts: Tensor | None = None) -> Tensor:
    """`[rows, time]`, the position in its document of each token that follows `cache`."""
    return token_ages(ids.new_zeros(len(ids)) + cache.position, time, None, starts)[0]


def load_with_any_memory(
    name: str, tokenizer: PreTrainedTokenizerBase | None, device: str, dtype: str, code: UserCode = NO_CODE
) -> tuple[PreTrainedModel, PreTrainedTokenizerBase]:
    """`load_pretrained`, where `name` may also be a memory's folder."""
    if not (Path(name, ADAPTER_FILE).is_file() and holds_adapter(Path(name))):
        return load_pretrained(name, tokenizer, device, dtype, code)
    model, own = AdaptedModel.load(Path(name), None, device, dtype, code, flag=None)
    return model.base, own if tokenizer is None else tokenizer_for(model.base, tokenizer)
