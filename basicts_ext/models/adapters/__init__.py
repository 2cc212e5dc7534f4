"""Adapters for models that follow another calling convention."""
