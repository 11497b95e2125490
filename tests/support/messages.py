"""Assert on a message's kind and facts, and not on its words."""


def kinds(messages):
    return [message.kind for message in messages]


def facts(messages, kind):
    """Return the facts of the one message of this kind."""
    (found,) = (message for message in messages if message.kind is kind)
    return found.facts
