"""Answering from an agent's memory, with any language model."""
