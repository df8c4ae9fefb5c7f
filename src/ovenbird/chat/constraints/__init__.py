"""Holding a reply to a JSON Schema, a regular expression, a grammar or a tool call."""

from ovenbird.chat.constraints.matcher import Constraint, ConstraintCompiler

__all__ = ["Constraint", "ConstraintCompiler"]
