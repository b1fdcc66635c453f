"""Running Hugging Face encoders. Only `automodel` needs torch.

sentences   an embedding model, run as its sentence-transformers files say
automodel   any architecture, through transformers
bert        BERT, on ONNX Runtime
graph       writing an ONNX graph
files       a model's files, from a folder or the hub
"""
