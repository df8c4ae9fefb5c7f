"""Rewrite rules, one per file."""
