"""What a config records about a user's memory and mixers.

A checkpoint holds no code. It describes the code that it was made with, and refuses to be built without it.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

from fastweights.common.errors import InputError
from fastweights.memories import MEMORIES
from fastweights.models.config import Config
from fastweights.models.memory_settings import MakeMemory, make_memory
from fastweights.models.user_mixer import MakeMixer, UserMixer
from fastweights.ops.rules import RuleName


class CodeError(InputError):
    """A model lacks its author's code, or was given other code. A command words the `remedy` anew."""

    def __init__(
        self,
        cause: str,
        remedy: str = "",
        part: Literal["memory", "rule", "mixer"] | None = None,
        name: str = "",
    ) -> None:
        super().__init__(f"{cause}; {remedy}" if remedy else cause)  # Unpickling gives only the message.
        self.cause, self.remedy, self.part, self.name = cause, remedy, part, name


def record_memory(config: Config, memory: MakeMemory | None) -> None:
    """Describes a user's `memory` in `config`. Raises if that describes another."""
    stored = config.custom_memory or {}
    # Whether all else is as in the built-in memory.
    plain = {"structure": None, "objective": config.memory_objective, "rate": 1}.items() <= stored.items()
    part: Any = "rule" if plain and stored["rule"] not in get_args(RuleName) else "memory"
    if memory is None:
        if stored:
            about = ", ".join(
                f"{name} {value}"
                for name in ("structure", "objective", "rule")
                if (value := stored.get(name))
            )
            raise CodeError(
                f"this model has a memory of its author's making ({about})", "pass it as memory=", part
            )
        return
    config.custom_memory = given = make_memory(config, memory)._parts
    for name, value in ({"starts_empty": None} | stored if stored else {}).items():
        if given.get(name) != value:
            raise CodeError(
                f"this model's memory has {name} {value!r}, not {given.get(name)!r}",
                "pass the same memory, or set custom_memory=None to change it",
                part,
            )


def record_mixers(
    config: Config, mixers: Mapping[str, MakeMixer], used: Sequence[str], built_in: Sequence[str]
) -> None:
    """Describes a user's `mixers` in `config`. Raises unless they cover the names `used` in its pattern."""
    stored = config.custom_mixers or {}
    for name in used:
        if name in built_in or name in mixers:
            continue
        if name in stored:
            cause = f"this model has a mixer of its author's making, {name} (class {stored[name]['class']})"
        elif name in MEMORIES:
            raise ValueError(f"in layer_pattern, {name} is a memory; give it a variant, as in lmm:{name}")
        else:
            cause = f"layer_pattern has {name!r}, which is none of {', '.join([*built_in, *mixers])}"
        raise CodeError(cause, f'pass it as mixers={{"{name}": ...}}', "mixer", name)
    given = {}
    for name, make in mixers.items():
        if name in built_in:
            raise ValueError(f"{name} is the name of a built-in mixer; call yours something else")
        if name not in used:
            raise ValueError(f"no block would use the mixer {name}; put it in layer_pattern, or leave it out")
        given[name] = UserMixer(name, make, config.hidden_size, config.num_attention_heads).description()
        if name in stored and (theirs := stored[name]["class"]) != given[name]["class"]:
            raise CodeError(
                f"this model's mixer {name} is a {theirs}, not a {given[name]['class']}",
                "pass the same mixer, or set custom_mixers=None to change it",
                "mixer",
                name,
            )
    config.custom_mixers = given or None
