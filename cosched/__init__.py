"""A batch scheduler that packs CPU and GPU jobs onto the same nodes.

The commands are the public interface. Every module of this package is internal.
"""

__version__ = "0.2.0"
__all__ = ["__version__"]
