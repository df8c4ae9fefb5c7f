"""Errors, options, files, the host machine and the disk cache: what every other package stands on."""
