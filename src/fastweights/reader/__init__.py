"""`Reader`: a pretrained model that remembers what it reads, with no training. Start at reader.py."""

import lazy_loader

# `__init__.pyi` lists the exports. Each loads on first use, so a served model needs no torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
