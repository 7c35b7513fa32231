"""Devices, sessions, the cache and safe files: all that the components share below the graph."""
