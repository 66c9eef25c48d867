"""The errors that the library raises on purpose."""


class CdvaeError(Exception):
    """Base of every error that the library raises on purpose."""


class PanelError(CdvaeError, ValueError):
    """The data cannot be used. The message names the column, unit or row, and the mend."""


class SettingError(CdvaeError, ValueError):
    """An argument is outside what the library accepts."""


class LimitError(CdvaeError, ValueError):
    """A result would be larger than a stated limit."""


class DivergenceError(CdvaeError, RuntimeError):
    """Training stopped because the loss was no longer finite."""


class StorageError(CdvaeError, ValueError):
    """A saved fit cannot be written or opened."""
