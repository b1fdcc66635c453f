"""Opening a `config.json` that an earlier release wrote.

Formats 2 to 4 only added settings. A file that lacks one gets the value under which its model was trained.
"""

from typing import Any

from fastweights.common.checks import check_format

FORMAT_VERSION = 4
# These are on in a new config that has a use for them. Before they existed, they were off.
ON_IF_NEW = ("continuum_gated", "memory_starts_empty")
# For the others, today's default is the earlier model. A user's saved note may resemble any of these names.
ADDED_SETTINGS = (
    *("memory_type", "layer_pattern", "custom_mixers"),
    *("error_memory_size", "memory_heads", "memory_head_size", "memory_rate", *ON_IF_NEW),
)


def migrate(settings: dict[str, Any]) -> None:
    """Turns a config's attributes into today's, in place. Only a saved one has a `transformers_version`."""
    check_format(settings["format_version"], FORMAT_VERSION, "the checkpoint")
    settings["format_version"] = FORMAT_VERSION
    for name in ON_IF_NEW:
        if settings["transformers_version"] and settings.get(name, False) is None:
            settings[name] = False
