"""Installing the service, and finding out what stands in its way."""
