"""The threads that call the driver, one for each GPU."""
