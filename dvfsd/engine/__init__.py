"""One cycle for the whole node: each GPU's terms, the policy's decisions, and the ledger.

A GPU's terms are what the policy may do with it, once the configuration, the schedule, its jobs and any hold
have had their say.
"""
