"""Models that keep learning while they read."""

import lazy_loader

# `__init__.pyi` lists the exports. Each loads on first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
