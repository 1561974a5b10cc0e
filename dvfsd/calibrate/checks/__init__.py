"""What `bench`, `selftest` and `verify` measure."""
