"""The `Model` interface, the registry and the built-in models."""
