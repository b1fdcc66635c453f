"""The settings that all our models have, and how a config is checked and saved.

transformers stores any keyword in silence. Our configs refuse what would have no effect: a misspelt setting,
another architecture's, or one that the others leave idle. A saved config keeps what its release let through.
"""

import difflib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from fastweights.common.checks import Count, Positive, Size, check
from fastweights.layers.base import head_size_of
from fastweights.models.migration import ADDED_SETTINGS, FORMAT_VERSION, ON_IF_NEW, migrate
from fastweights.ops.backends import Backend

# Settings of other architectures, which someone may expect ours to follow.
_NOT_FOLLOWED = {
    *("layer_types", "sliding_window", "use_sliding_window", "num_key_value_heads", "head_dim"),
    *("rope_theta", "rope_scaling", "rope_parameters", "hidden_act", "rms_norm_eps", "layer_norm_eps"),
    *("attention_bias", "mlp_bias", "attention_dropout", "hidden_dropout", "dropout", "initializer_range"),
    *("num_experts", "num_local_experts", "num_layers", "num_heads"),
    *("n_embd", "n_layer", "n_head", "d_model"),
}
_INSTEAD = {"memory": "memory_type", "error_memory": "error_memory_size", "pattern": "layer_pattern"}
_SHIM_MODULE = "modeling_fastweights"


class Config(PreTrainedConfig):
    """Each setting is checked against its annotation. A subclass adds its own, and `_idle_settings`."""

    _family: ClassVar[str]
    keys_to_ignore_at_inference = ["cache", "traces"]  # noqa: RUF012

    variant: str = ""
    vocab_size: Size = 257
    hidden_size: Size = 256
    num_hidden_layers: Size = 4
    num_attention_heads: Size = 4
    intermediate_size: Size | None = None
    chunk_size: Size = 64
    convolution_size: Count = 4
    memory_depth: Size = 2
    memory_expansion: Size = 2
    memory_rate: Positive | None = None
    error_memory_size: Size | None = None
    continuum_gated: bool | None = None
    memory_writes: bool = True
    memory_backend: Backend = "auto"
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    format_version: int = FORMAT_VERSION

    def __post_init__(self, **kwargs: Any) -> None:
        self._check()
        self._refuse_misspellings(kwargs)
        self._refuse(self._idle_settings())
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Writes `config.json`, and a shim for programs that load it without importing this package."""
        endings = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
        classes = {auto: self._family + ending for auto, ending in endings.items()}
        self.auto_map = write_shim(save_directory, "fastweights.models", classes)
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """What is saved. That leaves out `memory_backend`, which the next machine may not have."""
        return {name: value for name, value in super().to_dict().items() if name != "memory_backend"}

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. Loading through the shim calls this, and saving would then copy our source."""

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        """Each of our settings, with its annotation."""
        ours = (base for base in reversed(cls.__mro__) if issubclass(base, Config))
        annotations = (pair for base in ours for pair in inspect.get_annotations(base).items())
        return {name: kind for name, kind in annotations if not name.startswith("_")}

    @classmethod
    def _no_such_setting(cls, name: str, hint: str = "") -> ValueError:
        hint = hint or f"choose from {', '.join(cls._settings())}"
        return ValueError(f"{cls._family}Config has no setting {name!r}; {hint}")

    @classmethod
    def _in_use(cls, shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the `shared` settings that a model with its `own` settings has a use for."""
        trial = cls()
        vars(trial).update({**shared, **own})
        trial._check_each()
        wanted = cls._settings().keys() - trial._idle_settings().keys()
        return {name: value for name, value in shared.items() if name in wanted}

    @property
    def _is_saved(self) -> bool:
        return self.transformers_version is not None

    def _feed_forward_size(self) -> int:
        return self.intermediate_size or 3 * self.hidden_size

    def _state_is_bounded(self) -> bool:
        """Whether the cache stops growing with the text."""
        raise NotImplementedError

    def _idle_settings(self) -> dict[str, str]:
        """The settings that would do nothing beside the others, each with the reason."""
        raise NotImplementedError

    def _check(self) -> None:
        """Checks the settings, and fills in those that follow from others.

        A model calls this again, as `from_pretrained` assigns its keywords after the config is made.
        """
        migrate(vars(self))
        self._check_each()
        head_size_of(self.hidden_size, self.num_attention_heads)
        if self.error_memory_size and not self.tie_word_embeddings:
            raise ValueError("an error memory predicts with the embeddings; set tie_word_embeddings=True")
        self.intermediate_size = self._feed_forward_size()
        for name in ON_IF_NEW:
            if getattr(self, name, False) is None:
                setattr(self, name, name not in self._idle_settings())

    def _check_each(self) -> None:
        for name, kind in self._settings().items():
            check(kind, **{name: getattr(self, name)})

    def _default(self, name: str) -> Any:
        return False if name in ON_IF_NEW else getattr(type(self), name)

    def _refuse(self, idle: Mapping[str, str]) -> None:
        for name, reason in idle.items():
            if not self._is_saved and (value := getattr(self, name)) != self._default(name):
                raise ValueError(f"{name}={value!r} would have no effect, as {reason}; leave the setting out")

    def _refuse_misspellings(self, extras: dict[str, Any]) -> None:
        """Any other keyword is a user's note, and is kept."""
        ours = [name for name in self._settings() if not (self._is_saved and name in ADDED_SETTINGS)]
        theirs = {name for family in Config.__subclasses__() for name in family._settings()}
        for name in extras:
            if _INSTEAD.get(name) in ours:
                raise self._no_such_setting(name, f"use {_INSTEAD[name]}")
            if name in _NOT_FOLLOWED | theirs and not self._is_saved:
                raise self._no_such_setting(name, "it belongs to another model" if name in theirs else "")
            close = [known for known in ours if known in (f"memory_{name}", f"continuum_{name}")]
            if close := close or difflib.get_close_matches(name, ours, n=1, cutoff=0.85):
                raise self._no_such_setting(name, f"did you mean {close[0]!r}?")


def write_shim(folder: str | Path, package: str, classes: Mapping[str, str]) -> dict[str, str]:
    """Lets `trust_remote_code=True` find `classes`, by Auto class, in `package`. Returns the `auto_map`."""
    names = sorted(set(classes.values()))
    about = '"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""'
    shim = f"{about}\n\nfrom {package} import {', '.join(names)}\n\n__all__ = {json.dumps(names)}\n"
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{_SHIM_MODULE}.py").write_text(shim, "utf-8")
    return {auto: f"{_SHIM_MODULE}.{name}" for auto, name in classes.items()}
