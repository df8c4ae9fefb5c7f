"""The saved session, a released format that docs/sessions.md describes."""
