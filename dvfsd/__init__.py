"""dvfsd saves energy on NVIDIA GPUs by lowering clocks within a slowdown budget.

The Python modules are internal. docs/interface.md lists what stays stable between releases.
"""

__version__ = "0.1.0"
