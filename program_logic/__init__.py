"""fedlight as a library. Names load on first use, so that decoding and serving do not import TFF."""

import lazy_loader

# __init__.pyi lists the names, for type checkers too.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
