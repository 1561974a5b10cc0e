"""What a clock costs the work on one GPU, in time and in energy. It decides nothing, and does no I/O.

A window is about a second of one GPU's readings, and a row is a sum of windows under one cap. A reference is
a busy row with no cap. Amounts are the bytes and cycles of work that the counters show, and busy time that no
counter explains is opaque. A cap's stretch is the uncapped clock over the capped one, less 1.
"""
