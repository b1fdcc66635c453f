"""lm-evaluation-harness, from its own command line, on local copies of LAMBADA and PIQA.

    python benchmarks/harness.py DATA MODEL --out runs/harness

With a connection to Hugging Face, its own tasks `lambada_openai` and `piqa` do the same. Other options,
such as --limit, go to `lm_eval`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from experiments import needed

_LAMBADA = "https://github.com/cybertronai/bflm (lambada_test.jsonl)"
_PIQA = "https://github.com/ybisk/ybisk.github.io (piqa/data)"


def write_task(folder: Path, name: str, records: list[dict], metrics: list[str], **fields: str) -> None:
    (file := folder / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)), "utf-8")
    task = {
        "task": name,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(file.absolute())}},
        "test_split": "test",
        "doc_to_text": "context",
        "doc_to_target": "target",
        "metric_list": [{"metric": metric} for metric in metrics],
        **fields,
    }
    (folder / f"{name}.yaml").write_text(json.dumps(task), "utf-8")  # JSON is YAML too.


def write_tasks(data: Path, folder: Path) -> None:
    def lines(name: str, source: str) -> list:
        with needed(data / name, source).open(encoding="utf-8-sig") as file:
            return [json.loads(line) for line in file if line.strip()]

    passages = [record["text"].rpartition(" ") for record in lines("lambada/lambada_test.jsonl", _LAMBADA)]
    questions = zip(lines("piqa/valid.jsonl", _PIQA), lines("piqa/valid-labels.lst", _PIQA), strict=True)
    lambada = [{"context": start, "target": f" {word}"} for start, _, word in passages]
    piqa = [
        {"context": f"Question: {q['goal']}\nAnswer:", "choices": [q["sol1"], q["sol2"]], "target": label}
        for q, label in questions
    ]
    folder.mkdir(parents=True, exist_ok=True)
    write_task(folder, "local_lambada", lambada, ["perplexity", "acc"], output_type="loglikelihood")
    write_task(
        folder,
        "local_piqa",
        piqa,
        ["acc", "acc_norm"],
        output_type="multiple_choice",
        doc_to_choice="choices",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, metavar="DATA")
    parser.add_argument("model", metavar="MODEL")
    parser.add_argument("--out", type=Path, required=True)
    arguments, options = parser.parse_known_args()
    write_tasks(arguments.data, tasks := arguments.out / "tasks")
    command = [
        "--model",
        "hf",
        "--model_args",
        f"pretrained={arguments.model},trust_remote_code=True,max_length=4096",
    ]
    command += [
        "--include_path",
        tasks,
        "--tasks",
        "local_lambada,local_piqa",
        "--output_path",
        arguments.out,
    ]
    command += ["--device", "cpu", "--batch_size", "16", *options]
    sys.exit(subprocess.run([sys.executable, "-m", "lm_eval", *command]).returncode)
