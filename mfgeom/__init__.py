"""mfgeom: find concept directions in a language model, measure how they relate, and test whether it uses them.

Names load on first use, so importing the package costs nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.3.0"
