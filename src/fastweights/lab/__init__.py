"""The laboratory, which trains and measures models: `fastweights train`, `eval`, `compare`, `bench`, `demo`.

Its interface is the command line, and `Method`, from which users derive their own for `compare`.
"""

import lazy_loader

# On first use, so that the command line starts without torch.
__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, [], {"compare.methods": ["Method", "Stage"]})
