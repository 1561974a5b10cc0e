"""One cycle for the whole node: each GPU's terms, the policy's decisions, and the ledger."""
