"""Opens runs that were stored in an earlier format."""
