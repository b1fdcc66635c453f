"""Routes messages to intents, and learns from each answer at once. It starts with no intents at all.

    python examples/intents.py [FILE]

Type a message. Then press Enter to accept its intent, or type the right one, which may be new. Ctrl-D ends.
FILE keeps the memory for the next run. Its size does not depend on the number of messages.
"""

import sys
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import fastweights as fw

ENCODER = "sentence-transformers/all-mpnet-base-v2"


@torch.no_grad()
def main(file: str = "intents.safetensors") -> None:
    tokenizer, encoder = AutoTokenizer.from_pretrained(ENCODER), AutoModel.from_pretrained(ENCODER)
    memory = fw.layers.LeastSquaresMemory(key_size=encoder.config.hidden_size)
    intents, state = fw.load_state(file) if Path(file).exists() else ([], None)
    fw.save_state((intents, state), file)  # If it cannot be written, fail before anything is typed.
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            tokens = tokenizer(input("message: "), truncation=True, return_tensors="pt")
            key = F.normalize(encoder(**tokens).last_hidden_state.mean(1))[0]
            guess = intents[memory.read(key, state).argmax()] if intents else ""
            if intent := input(f"intent [{guess}]: ").strip() or guess:
                if intent not in intents:
                    intents.append(intent)
                state = memory.write(key, intents.index(intent), state)
    fw.save_state((intents, state), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
