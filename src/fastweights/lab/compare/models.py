"""From a `--model` to something that builds it: one of ours, or transformers' Llama or Mamba-2.

Every new one gets the parameters of the preset's MAG, after `--set`. Most make up the difference in their
feed-forward width. Mamba-2 has no such layer, so it does in its depth, and then in the size of its state.
"""

from collections.abc import Callable
from copy import deepcopy
from dataclasses import dataclass, field, fields
from functools import partial
from pathlib import Path
from typing import Any, get_args

import torch
from huggingface_hub.errors import StrictDataclassError
from torch import nn
from transformers import AutoModelForCausalLM, LlamaConfig, Mamba2Config, PreTrainedTokenizerBase

from fastweights.common.errors import InputError
from fastweights.common.integrity import checksums
from fastweights.common.sources import code_checksums
from fastweights.common.terminal import warn
from fastweights.lab.compare.methods import Method
from fastweights.lab.compare.settings import Entry, Settings
from fastweights.layers import NeuralMemory
from fastweights.memories import MEMORIES
from fastweights.models import presets
from fastweights.models.migration import ON_IF_NEW
from fastweights.models.presets import CONFIGS, build, count_parameters, matching_width, preset
from fastweights.models.settings import HOPES, Variant
from fastweights.models.user_code import UserCode
from fastweights.ops import BlockRule
from fastweights.pretrained.loading import check_tokenizer, load_model, load_saved_tokenizer

TRAINED = "trained"  # the kind of a model that is loaded from a folder
_BASELINES: dict[str, Any] = {"llama": LlamaConfig, "mamba2": Mamba2Config}
# The arguments of `preset` that each of our kinds stands for.
_OURS: dict[str, dict[str, Any]] = {
    **{variant: {"model": "titans", "variant": variant} for variant in (*get_args(Variant), "hybrid")},
    **{name: {"model": "hope", "variant": variant} for name, variant in HOPES.items()},
    **{name: {"model": "titans", "memory_type": name} for name in MEMORIES},
}
# The settings of `--set` that the baselines follow. With the width, they fix the parameters that all get.
_SIZES = ("hidden_size", "num_hidden_layers", "num_attention_heads", "tie_word_embeddings", "vocab_size")
_WIDTH = "intermediate_size"
_FIXED = ("vocab_size", "custom_memory", "custom_mixers", "format_version")
_CODE = ("memory", "rule", "mixer")
_MAMBA_CHUNK = 16  # It changes only the speed. transformers' 256 is for kernels, and is slow without them.


@dataclass(frozen=True)
class Model:
    build: Callable[..., Any]
    identity: dict[str, Any]  # all that a result depends on, with the number of its `parameters`
    budget: int  # the parameters that it should have
    training: dict[str, Any] = field(default_factory=dict)  # its own optimizer and weight decay, if any
    axes: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # the values to try for each setting
    method: type[Method] | None = Method  # With None it is written, not trained, and `axes` are for `build`.
    tokenizer: PreTrainedTokenizerBase | None = None  # None is bytes.

    def check_own_code(self) -> None:
        """Runs a user's parts, so that a fault shows before any training, and looking ahead is refused."""
        if not self.identity.get("code"):
            return
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(0)
            model = self.build().eval()
            ids = torch.randint(vocab_size := model.config.vocab_size, (1, 16))
            changed = torch.cat([ids[:, :7], (ids[:, 7:] + 1) % vocab_size], 1)
            before, after = (model(x, use_cache=False).logits[:, :7] for x in (ids, changed))
        if not torch.allclose(before, after, atol=1e-4, equal_nan=True):
            raise InputError("its predictions depend on later tokens; fw.testing.check_memory helps find why")

    def block_size(self) -> int:
        """The largest chunk among its block rules, or 0. Within one, such a memory shows nothing."""
        with torch.device("meta"):
            memories = [m for m in self.build().modules() if isinstance(m, NeuralMemory)]
        return max((m.chunk_size for m in memories if isinstance(m._update.rule, BlockRule)), default=0)


def check_changes(settings: Settings) -> None:
    """Refuses a `--set` that no model has. One that only these lack is a warning, to suit recipes."""
    known = {name for config in CONFIGS.values() for name in config._settings()} - {*_FIXED, "variant"}
    ours = [_OURS[entry.kind] | entry.settings for entry in settings.models if entry.kind in _OURS]
    used = {name for own in ours for name in CONFIGS[own["model"]]._in_use(settings.changes, own)}
    for name in settings.changes:
        if name not in known:
            raise InputError(f"--set cannot change {name!r}; choose from {', '.join(sorted(known))}")
        if name not in (*_SIZES, _WIDTH, *used):
            warn(f"none of these models has the setting {name}")


def make_model(entry: Entry, settings: Settings, vocab_size: int) -> Model:
    """Runs the code that `entry` names. Nothing is allocated until the model is built."""
    if fixed := [name for name in entry.settings if name in _FIXED]:
        raise InputError(f"{fixed[0]} follows from the task and the code; leave it out")
    shared = {"tie_word_embeddings": False, **settings.changes, "vocab_size": vocab_size}
    mag = preset(settings.preset, **{name: shared[name] for name in (*_SIZES, _WIDTH) if name in shared})
    budget, sizes = count_parameters(partial(build, mag)), {name: getattr(mag, name) for name in _SIZES}
    if entry.kind in _OURS:
        make, identity = _ours(entry, settings.preset, settings.changes | sizes, budget)
    elif entry.kind in _BASELINES:
        if entry.kind == "mamba2":  # As in its authors' code. Untied, it takes far longer to learn recall.
            sizes["tie_word_embeddings"] = settings.changes.get("tie_word_embeddings", True)
        try:
            make, identity = _baseline(entry, sizes, budget)
        except StrictDataclassError as error:
            raise ValueError(error) from None
    else:
        kinds, own = ", ".join([*_BASELINES, *_OURS, TRAINED]), '"mag memory=FILE.py:NAME"'
        raise InputError(f"there is no such model; choose from {kinds}, and give your own code as in {own}")

    def initialised() -> Any:
        if not (model := make()).config.tie_word_embeddings:
            # The first updates drown small embeddings, and attention then takes far longer to learn recall.
            nn.init.normal_(model.get_input_embeddings().get_parameter("weight"))
        return model

    return Model(initialised, identity | {"kind": entry.kind, "parameters": count_parameters(make)}, budget)


def trained_model(settings: dict[str, Any]) -> Model:
    """The Titans or Hope model in `settings["folder"]`, with its tokenizer. Each trial gets a copy."""
    code, sums = _own_code(own := dict(settings))
    if own.keys() != {"folder"}:
        raise InputError("it takes the model from folder=PATH; give that, and no setting of the model")
    model = load_model(folder := Path(own["folder"]), "cpu", "float32", code)
    check_tokenizer(tokenizer := load_saved_tokenizer(folder), model)
    if tokenizer.eos_token_id is None:
        raise InputError(f"the tokenizer of {folder} has no eos_token to separate documents; give it one")
    files = (file for name in ("config.json", "model*", "tokenizer*") for file in folder.glob(name))
    identity = {"kind": TRAINED, "files": checksums(x for x in files if x.suffix != ".py"), "code": sums}
    count = model.num_parameters()
    return Model(partial(deepcopy, model), identity | {"parameters": count}, count, tokenizer=tokenizer)


def _own_code(own: dict[str, Any]) -> tuple[UserCode, dict[str, list[str]]]:
    """Takes the settings that name code out of `own`, and runs it. Gives its checksums too."""
    references = {name: own.pop(name) for name in _CODE if name in own}
    mixers = references["mixer"].split(",") if "mixer" in references else []
    for name, setting in {"memory": "memory_type", "rule": "memory_rule"}.items():
        if name in references and ":" not in str(references[name]):
            raise InputError(f"{name}= takes FILE.py:NAME; choose a built-in one with {setting}=")
    (code := UserCode(references.get("memory"), references.get("rule"), mixers)).arguments()
    sums = {}
    for setting, named in references.items():
        for given in mixers if setting == "mixer" else [named]:
            alias, _, reference = given.rpartition("=") if setting == "mixer" else ("", "", given)
            sums[f"{setting}:{alias}:{reference.rpartition(':')[2]}"] = code_checksums(reference)
    return code, sums


_Made = tuple[Callable[[], Any], dict[str, Any]]


def _ours(entry: Entry, size: str, shared: dict[str, Any], budget: int) -> _Made:
    own, kind = dict(entry.settings), _OURS[entry.kind]
    user_code, sums = _own_code(own)
    code, family = user_code.arguments(), CONFIGS[kind["model"]]
    changes = family._in_use(shared, kind | own) | kind | own

    def config(width: Any) -> Any:
        return preset(size, **code, **changes | {_WIDTH: width})

    if _WIDTH not in own:
        step = presets.width_multiple(config(1024))  # Any width gives the same step.
        changes[_WIDTH] = matching_width(lambda width: build(config(width), **code), budget, step)
    made = config(changes[_WIDTH])
    listed = {name: value for name, value in shared.items() if name in family._settings()} | changes
    listed |= {name: getattr(made, name) for name in ON_IF_NEW if hasattr(made, name)}  # Their defaults vary.
    return lambda: build(deepcopy(made), **code), {"preset": size, "settings": listed, "code": sums}


def _baseline(entry: Entry, sizes: dict[str, Any], budget: int) -> _Made:
    config_class, own = _BASELINES[entry.kind], entry.settings
    if unknown := sorted(own.keys() - {each.name for each in fields(config_class)}):
        raise InputError(f"it has no setting {unknown[0]!r}; see transformers' {config_class.__name__}")
    changes = sizes | own
    # transformers' default scales suit widths near 1,000. This is the rule of our own models.
    changes.setdefault("initializer_range", 0.5 * changes["hidden_size"] ** -0.5)
    changes |= dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id"))  # Every id is a token.

    def make(**more: int) -> Any:
        return AutoModelForCausalLM.from_config(config_class(**changes | more))

    def match(name: str, multiple: int) -> None:
        if name not in own:
            changes[name] = matching_width(lambda size: make(**{name: size}), budget, multiple)

    if entry.kind == "llama":
        match(_WIDTH, 8)
    else:
        # Heads as large as the other models', with a state twice that: Mamba-2's own proportion.
        head = changes.setdefault("head_dim", changes["hidden_size"] // changes.pop("num_attention_heads"))
        heads = changes.get("expand", Mamba2Config.expand) * changes["hidden_size"] // head
        changes = dict(num_heads=heads, n_groups=1, state_size=2 * head, chunk_size=_MAMBA_CHUNK) | changes
        match("num_hidden_layers", 1)
        if count_parameters(partial(make, state_size=head)) > budget and "num_hidden_layers" not in own:
            changes["num_hidden_layers"] -= 1  # Rather a block fewer than a state smaller than a head.
        match("state_size", 2)
    return make, {"settings": changes}
