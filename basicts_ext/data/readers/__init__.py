"""Parsers of users' files. `basicts_ext.data.read` is their entry point."""
