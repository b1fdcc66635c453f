"""The model that an evaluation measures: one of ours, an adapter on its base, or any causal model."""

from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from torch import Tensor

from fastweights.common.errors import InputError
from fastweights.lab.evals.settings import ModelChoice
from fastweights.lab.plots import Json, literal
from fastweights.lab.result_files import write_results
from fastweights.lab.scoring import token_losses
from fastweights.layers.base import has_writes
from fastweights.models.user_code import UserCode
from fastweights.pretrained.adapter.file import holds_adapter
from fastweights.pretrained.adapter.model import AdaptedModel
from fastweights.pretrained.anatomy import position_limit
from fastweights.pretrained.loading import load_named, stop_writes, use_backend


class EvaluatedModel:
    """A loaded model. `window` is the most tokens that it is shown at once, or None if there is no limit."""

    model: Any

    def __init__(self, choice: ModelChoice) -> None:
        name, window, code = choice.name, choice.window, UserCode(choice.memory, choice.rule, choice.mixers)
        if holds_adapter(folder := Path(name)):
            loaded = AdaptedModel.load(folder, choice.base, choice.device, choice.dtype, code)
            self.model, self.tokenizer = loaded
            if self.model.window and window:
                raise InputError(f"{name} has its own window, of {self.model.window}; leave out --window")
            limit = self.model.position_limit
        elif choice.base is not None:
            raise InputError(f"{name} is not an adapter's folder; leave out --base")
        else:
            self.model, self.tokenizer = load_named(name, choice.device, choice.dtype, code)
            limit = position_limit(self.model)
        use_backend(self.model, choice.backend)
        if not choice.writes:
            stop_writes(self.model, name)
        if limit and window and window > limit:
            raise InputError(f"{name} has only {limit} positions; lower --window")
        self.name, self.window, self.backend = name, window or limit, choice.backend
        # What comes before a document. Without it nothing predicts the first token, which then has no loss.
        self.start_ids = [] if self.tokenizer.bos_token_id is None else [self.tokenizer.bos_token_id]

    def token_losses(self, document: Iterable[list[int]]) -> Iterator[Tensor]:
        return token_losses(self.model, chain([self.start_ids], document), self.window)

    def write(self, out: Path, task: str, content: Json, figure: Figure, page: str | None = None) -> None:
        """`write_results`, with this model described in the JSON and named in the figure."""
        model, is_adapter = self.model, isinstance(self.model, AdaptedModel)
        described = {
            "name": self.name,
            "type": model.config.model_type,
            "parameters": sum(x.numel() for x in (model.base if is_adapter else model).parameters()),
            "writes": has_writes(model),
            "window": self.window,
            "dtype": str(model.dtype).removeprefix("torch."),
            "backend": self.backend,
            **({"adapter": {"base": model.identity.name, **model.settings}} if is_adapter else {}),
        }
        figure.suptitle(literal(self.name))
        write_results(out, task, {"model": described, "device": model.device.type, **content}, figure, page)
