"""The commands: overrides in, objects built, errors printed."""
