"""dvfsd saves energy on NVIDIA GPUs by lowering clocks within a slowdown budget.

The Python modules are internal. docs/interface.md lists what stays stable between releases.
"""

# The wheel and the packages read this line, and packaging/chart_schema.py copies it into the chart.
__version__ = "0.2.0"
