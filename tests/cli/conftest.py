import pytest

from ovenbird import Session


@pytest.fixture
def messages_with_images(monkeypatch):
    """The content of each message that came in parts. The tiny model cannot see, so it gets their text alone."""
    found = []
    add_messages = Session.add_messages

    def add_text(session, messages):
        for message in messages:
            if isinstance(message["content"], list):
                found.append(message["content"])
                message["content"] = message["content"][-1]["text"]
        add_messages(session, messages)

    monkeypatch.setattr(Session, "add_messages", add_text)
    return found
