"""The user's own code in a run: tasks, and the model's memory, rule or mixers.

`run.json` records how that code was named, but those names are never loaded. Code comes only from the options
of the command at hand, so a resumed run must be given them again. It also records a digest of
each, so that an edit does not pass unnoticed.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from fastweights.common.errors import InputError
from fastweights.common.plugins import names_code
from fastweights.common.sources import code_digests
from fastweights.common.terminal import shell_path
from fastweights.data.problems import Task
from fastweights.lab.samples.tasks import needle_task, training_task
from fastweights.lab.training.settings import TrainingSettings, flag

CODE_SETTINGS = ("memory", "rule", "mixers", "tasks")


@dataclass(frozen=True)
class Code:
    tasks: Mapping[str, Task] = field(default_factory=dict)  # under the names that the run began with
    model: Mapping[str, Any] = field(default_factory=dict)  # any `memory` and `mixers` for `build`
    digests: dict[str, str] = field(default_factory=dict)  # by option and name, as in "--rule Descent"

    @classmethod
    def load(cls, options: Mapping[str, Any], settings: TrainingSettings) -> "Code":
        """Runs the code that this command's `options` name, for the run with these `settings`."""
        if missing := code_flags({name: x for name, x in asdict(settings).items() if name not in options}):
            raise InputError(f"a run's folder never runs its own code; if you trust it, add{missing}")
        pairs = zip(settings.tasks, options.get("tasks", settings.tasks), strict=True)
        tasks = {name: needle_task(given) for name, given in pairs if names_code(name)}
        from fastweights.models.user_code import UserCode  # It imports torch.

        memory = None if settings.shipped_memory is not None else options.get("memory")
        model = UserCode(memory, options.get("rule"), options.get("mixers")).arguments()
        flags = {flag(name): filter(names_code, _listed(options.get(name))) for name in CODE_SETTINGS}
        return cls(tasks, model, code_digests(flags))

    def recall_tasks(self, settings: TrainingSettings, babi: Any, held_out: bool) -> dict[str, Task]:
        return {x: self.tasks.get(x) or training_task(x, babi, held_out) for x in settings.recall_tasks}

    def check_unedited(self, digests: Mapping[str, str] | None) -> None:
        """Raises unless this is the code whose `digests` a run recorded."""
        if edited := [name for name, digest in (digests or {}).items() if self.digests.get(name) != digest]:
            cause = f"the code of {' and '.join(edited)} is not what the run has trained with"
            raise InputError(f"{cause}; undo the edit, or add --accept-edits to go on with the new code")


NO_CODE = Code()


def code_flags(options: Mapping[str, Any]) -> str:
    """Those of `options` that name code, as they would be typed. Each flag has a space before it."""
    return "".join(
        f" {flag(name)} {shell_path(reference)}"
        for name in CODE_SETTINGS
        if any(map(names_code, references := _listed(options.get(name))))
        for reference in references
    )


def without_files(references: list[str] | str | None) -> list[str]:
    """What must stay the same on resuming: each object's name. Its file may have moved."""
    return [":" * names_code(each) + each.rpartition(":")[2] for each in _listed(references)]


def _listed(references: list[str] | str | None) -> list[str]:
    return [references] if isinstance(references, str) else references or []
