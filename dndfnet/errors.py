"""The one kind of error that the commands print without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""
