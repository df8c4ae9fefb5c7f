"""The published Granite Docling writes a table with control tokens of its own."""

import base64
import io

import pytest
from PIL import Image, ImageDraw, ImageFont

from tests.server.serving import serving

ROWS = [("Item", "Count", "Price"), ("Nails", "12", "30"), ("Screws", "40", "75"), ("Hinges", "6", "18")]


def drawn_table():
    picture = Image.new("RGB", (512, 256), "white")
    draw = ImageDraw.Draw(picture)
    for row, cells in enumerate(ROWS):
        for column, text in enumerate(cells):
            left = 16 + 160 * column
            top = 16 + 56 * row
            draw.rectangle((left, top, left + 160, top + 56), outline="black", width=2)
            draw.text((left + 16, top + 14), text, "black", ImageFont.load_default(26))
    picture.save(file := io.BytesIO(), "PNG")
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()


@pytest.mark.peers
def test_a_drawn_table_comes_back_with_its_cell_markers():
    picture = {"type": "image_url", "image_url": {"url": drawn_table()}}
    messages = [{"role": "user", "content": [picture, {"type": "text", "text": "Convert table to OTSL."}]}]
    with serving("ibm-granite/granite-docling-258M", options={}) as server:
        ((name, served),) = server.catalog.served.items()
        with served.runner.session(temperature=0, max_tokens=120) as session:
            session.add_messages(messages)
            reply = session.predict()
            session.add_message("user", "Again.")
            history = session.tokens[reply.usage.prompt_tokens :]
        answer = server.chat(model=name, messages=messages, temperature=0, max_tokens=120, timeout=600)
    assert "<fcel>Nails<fcel>12<fcel>30<nl>" in reply.text
    assert answer.choices[0].message.content == reply.text
    assert ", ".join(map(str, reply.tokens[1:-1])) in ", ".join(map(str, history))
