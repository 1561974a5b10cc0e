"""The control socket: both of its ends, and what passes between them."""
