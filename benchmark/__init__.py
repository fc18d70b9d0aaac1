"""How robust is this image classifier really? The public library is listed in __init__.pyi and docs/commands.md."""

import lazy_loader

# Each name is imported on first use, because torch takes seconds and `rvbench --help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
