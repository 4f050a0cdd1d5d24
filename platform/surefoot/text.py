"""Text from file names and user input, made safe to store and send."""


def valid_unicode(text: str) -> str:
    """With "?" for each lone surrogate, which is how Python reads bytes that are not UTF-8."""
    return text.encode(errors="replace").decode()
