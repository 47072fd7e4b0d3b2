"""The one kind of error that the commands print without a traceback."""


class UserError(Exception):
    """Something the user can put right. The message names the cause and the fix."""


class FailedToLearn(UserError):
    """A run diverged or died. In a search that is a trial's result, and not a fault."""


class NotLearning(FailedToLearn):
    """It has not diverged, but has no gradient or stays at chance."""


class LoadingFailed(UserError):
    """Samples could not be loaded, through no fault of theirs. Nothing may be made of the rest."""


class Outage(LoadingFailed):
    """A file system or another rank is away. The same command will work once it is back."""


class Denied(LoadingFailed):
    """This user may not read a sample. Others may, so it is never stored as unreadable."""


class SharedError(UserError):
    """Every rank raises the same one, so only the first need print it."""


class RunIsBusy(UserError):
    """Another job holds the run's lock."""


def counted(number: int, noun: str) -> str:
    """For messages: "1 step", or "1,300 steps"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"
