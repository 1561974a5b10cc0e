"""The only code that changes a GPU, and the journal that undoes it."""
