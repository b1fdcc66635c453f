"""Running Hugging Face encoders. Only `automodel` needs torch.

sentences   an embedding model, run as its sentence-transformers files say
exported    a model's published ONNX file, on ONNX Runtime
automodel   a model's safetensors, through transformers
files       a model's files, from a folder or the hub
"""
