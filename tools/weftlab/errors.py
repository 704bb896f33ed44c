"""The lab's exceptions."""


class LabError(Exception):
    """A failure whose message is written for the lab's user."""


class NotFound(LabError):
    """No such Kubernetes object."""
