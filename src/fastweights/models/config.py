"""The settings that all our models have, and how a config is checked and saved."""

import difflib
import inspect
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from fastweights.common.checks import check_choice, check_sizes
from fastweights.layers.base import check_heads, check_rate
from fastweights.ops.backends import Backend

FORMAT_VERSION = 4  # A hybrid with `continuum_gated` has format 4 too, as only Hope had that before.
# The format that brought each later setting. An earlier release would store it as a note, and build another
# model. A config is saved without those that are unset or false, in the earliest format that has the rest.
_SINCE_FORMAT = {
    **dict.fromkeys(("memory_type", "layer_pattern", "custom_mixers"), 2),
    **dict.fromkeys(("error_memory_size", "memory_heads", "memory_head_size", "continuum_gated"), 3),
    **dict.fromkeys(("memory_rate", "memory_starts_empty"), 4),
}
# Settings that are on in a new config that has a use for them, and off in a saved one that lacks them.
ON_IF_NEW = ("continuum_gated", "memory_starts_empty")

# Settings of other architectures, which someone may expect ours to follow.
_NOT_FOLLOWED = {
    *("layer_types", "sliding_window", "use_sliding_window", "num_key_value_heads", "head_dim"),
    *("rope_theta", "rope_scaling", "rope_parameters", "hidden_act", "rms_norm_eps", "layer_norm_eps"),
    *("attention_bias", "mlp_bias", "attention_dropout", "hidden_dropout", "dropout", "initializer_range"),
    *(
        "num_experts",
        "num_local_experts",
        "n_embd",
        "n_layer",
        "n_head",
        "d_model",
        "num_layers",
        "num_heads",
    ),
}
_INSTEAD = {"memory": "memory_type", "error_memory": "error_memory_size", "pattern": "layer_pattern"}
_SHIM_MODULE = "modeling_fastweights"


def write_shim(folder: str | Path, package: str, classes: Mapping[str, str]) -> dict[str, str]:
    """Lets `trust_remote_code=True` find `classes`, by Auto class, in `package`. Returns the `auto_map`."""
    names = sorted(set(classes.values()))
    about = '"""Lets `trust_remote_code=True` find the classes of the installed fastweights package."""'
    shim = f"{about}\n\nfrom {package} import {', '.join(names)}\n\n__all__ = {json.dumps(names)}\n"
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{_SHIM_MODULE}.py").write_text(shim, "utf-8")
    return {auto: f"{_SHIM_MODULE}.{name}" for auto, name in classes.items()}


class Config(PreTrainedConfig):
    _family: ClassVar[str]
    keys_to_ignore_at_inference = ["cache", "traces"]  # noqa: RUF012

    variant: str = ""
    vocab_size: int = 257
    hidden_size: int = 256
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    intermediate_size: int | None = None
    chunk_size: int = 64
    convolution_size: int = 4
    memory_depth: int = 2
    memory_expansion: int = 2
    memory_rate: float | None = None
    error_memory_size: int | None = None
    continuum_gated: bool | None = None
    memory_writes: bool = True
    memory_backend: Backend = "auto"
    tie_word_embeddings: bool = True
    use_cache: bool = True
    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    format_version: int = 1

    def __post_init__(self, **kwargs: Any) -> None:
        if self.format_version > FORMAT_VERSION:
            raise ValueError(
                f"the checkpoint has format {self.format_version}, and this release reads up to "
                f"{FORMAT_VERSION}; upgrade fastweights"
            )
        self._refuse_misspellings(kwargs)
        self._fill_defaults()
        self._check()
        self._refuse_idle_settings()
        self.format_version = self._format()
        super().__post_init__(**kwargs)

    def save_pretrained(self, save_directory: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        """Writes `config.json`, and a shim for programs that load it without importing this package."""
        endings = {"AutoConfig": "Config", "AutoModel": "Model", "AutoModelForCausalLM": "ForCausalLM"}
        classes = {auto: self._family + ending for auto, ending in endings.items()}
        self.auto_map = write_shim(save_directory, "fastweights.models", classes)
        super().save_pretrained(save_directory, push_to_hub=push_to_hub, **kwargs)

    def to_dict(self) -> dict[str, Any]:
        """What is saved. That leaves out `memory_backend`, which the next machine may not have."""
        left_out = {"memory_backend", *(n for n in _SINCE_FORMAT if not getattr(self, n, None))}
        saved = {name: value for name, value in super().to_dict().items() if name not in left_out}
        return saved | {"format_version": self._format()}

    def _format(self) -> int:
        used = (since for name, since in _SINCE_FORMAT.items() if getattr(self, name, None))
        return max(used, default=1)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = "AutoConfig") -> None:
        """Does nothing. Loading through the shim calls this, and saving would then copy our source."""

    @classmethod
    def _settings(cls) -> dict[str, Any]:
        """Each of our settings, with its type."""
        ours = (base for base in reversed(cls.__mro__) if issubclass(base, Config))
        annotations = (pair for base in ours for pair in inspect.get_annotations(base).items())
        return {name: kind for name, kind in annotations if not name.startswith("_")}

    @classmethod
    def _no_such_setting(cls, name: str) -> str:
        return f"{cls._family}Config has no setting {name!r}; choose from {', '.join(cls._settings())}"

    @classmethod
    def _in_use(cls, shared: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
        """Those of the `shared` settings that a model with its `own` settings has a use for."""
        unchecked = cls()
        vars(unchecked).update({**shared, **own})
        wanted = cls._settings().keys() - unchecked._idle_settings().keys()
        return {name: value for name, value in shared.items() if name in wanted}

    @property
    def _is_saved(self) -> bool:
        """A saved config keeps the defaults of its release, and what that release let through."""
        return self.transformers_version is not None

    def _idle_settings(self) -> dict[str, str]:
        """The settings that would do nothing beside the others, each with the reason."""
        raise NotImplementedError

    def _default(self, name: str) -> Any:
        return False if name in ON_IF_NEW else getattr(type(self), name)

    def _refuse_idle_settings(self) -> None:
        for name, reason in self._idle_settings().items():
            if not self._is_saved and (value := getattr(self, name)) != self._default(name):
                raise ValueError(f"{name}={value!r} would have no effect, as {reason}; leave the setting out")

    def _feed_forward_size(self) -> int:
        assert self.intermediate_size is not None  # `_fill_defaults` has set it.
        return self.intermediate_size

    def _state_is_bounded(self) -> bool:
        """Whether the cache stops growing with the text."""
        raise NotImplementedError

    def _fill_defaults(self) -> None:
        if self.intermediate_size is None:
            self.intermediate_size = 3 * self.hidden_size
        for name in ON_IF_NEW:
            if getattr(self, name, False) is None:
                setattr(self, name, not self._is_saved and name not in self._idle_settings())

    def _check(self) -> None:
        positive = (
            "vocab_size hidden_size num_hidden_layers num_attention_heads intermediate_size "
            "chunk_size memory_depth memory_expansion"
        )
        check_sizes(1, **{name: getattr(self, name) for name in positive.split()})
        check_sizes(0, convolution_size=self.convolution_size)
        if self.memory_rate is not None:
            check_rate("memory_rate", self.memory_rate)
        if self.error_memory_size is True:
            raise ValueError("error_memory_size is the size of a key; give a number, such as 512")
        if self.error_memory_size is not None:
            check_sizes(1, error_memory_size=self.error_memory_size)
            if not self.tie_word_embeddings:
                raise ValueError("an error memory predicts with the embeddings; set tie_word_embeddings=True")
        check_choice("memory_backend", self.memory_backend, Backend)
        check_heads(self.hidden_size, self.num_attention_heads)
        for name, kind in self._settings().items():
            if kind in (bool, bool | None) and not isinstance(getattr(self, name), kind):
                raise ValueError(f"{name} must be true or false, got {getattr(self, name)!r}")

    def _refuse_misspellings(self, extras: dict[str, Any]) -> None:
        """transformers stores any unknown setting in silence. One that resembles ours is a mistake."""
        saved = self._is_saved  # It may hold notes that only resemble later settings.
        ours = [name for name in self._settings() if not (saved and name in _SINCE_FORMAT)]
        theirs = {name for family in Config.__subclasses__() for name in family._settings()}
        for name in extras:
            if name in _INSTEAD and _INSTEAD[name] in ours:
                raise ValueError(f"{self._family}Config has no setting {name!r}; use {_INSTEAD[name]}")
            if name in _NOT_FOLLOWED and not saved:
                raise ValueError(self._no_such_setting(name))
            if name in theirs and name not in ours and not saved:
                raise ValueError(f"{self._family}Config has no setting {name!r}; it belongs to another model")
            close = [known for known in ours if known in (f"memory_{name}", f"continuum_{name}")]
            if close := close or difflib.get_close_matches(name, ours, n=1, cutoff=0.85):
                raise ValueError(f"{self._family}Config has no setting {name!r}; did you mean {close[0]!r}?")
