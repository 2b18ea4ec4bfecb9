"""The exception that the package and its extension share."""


class Error(Exception):
    """A fault in a file, a model, an input or an option, or a missing device."""

    __module__ = "sessile"
