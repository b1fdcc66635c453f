"""The chunked backend: each chunk's writes and reads as matrix products in PyTorch. Start at `passes.py`."""
