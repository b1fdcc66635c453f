"""`fastweights eval babilong`: bAbI's test questions, with their facts spread through a long text."""

from dataclasses import asdict
from pathlib import Path

from matplotlib.figure import Figure

from fastweights.data.tasks import Stories
from fastweights.evals.recall import Score, recall_table, score_recall
from fastweights.evals.result_files import result_folder
from fastweights.evals.results import write_results
from fastweights.evals.settings import ModelChoice, RecallSettings
from fastweights.evals.subject import Subject


def run_babilong(choice: ModelChoice, settings: RecallSettings, babi: Path | None, out: Path) -> None:
    tasks = {name: Stories.read(babi, name, "test") for name in settings.tasks}
    subject = Subject.load(choice)
    with result_folder(out):
        scores = score_recall(subject, dict(tasks), settings)
    print(recall_table(scores, subject, by_depth=False))
    chance = {name: stories.chance() for name, stories in tasks.items()}
    print("The commonest answer scores", ", ".join(f"{x:.0%} on {name}" for name, x in chance.items()))
    content = {
        "settings": asdict(settings) | {"babi": str(babi)},
        "chance": chance,
        "scores": [score.as_json() for score in scores],
    }
    write_results(out, "babilong", subject, content, _plot(scores, settings))


def _plot(scores: list[Score], settings: RecallSettings) -> Figure:
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="tokens", ylabel="exact answers", ylim=(-0.02, 1.02))
    for name in settings.tasks:
        theirs = [score for score in scores if score.task == name]
        axes.plot(settings.lengths, [score.accuracy for score in theirs], "o-", label=name)
        lows, highs = zip(*(score.interval() for score in theirs), strict=True)
        axes.fill_between(settings.lengths, lows, highs, alpha=0.15)
    axes.set_xticks(settings.lengths, [f"{length:,}" for length in settings.lengths])
    axes.minorticks_off()
    axes.legend()
    return figure
