"""Draw a receipt, and have a small vision model turn the picture into JSON.

python examples/receipt_to_json.py
"""

import base64
import io

from PIL import Image, ImageDraw, ImageFont

from structgen import Engine

ITEMS = {"Coffee": 3.50, "Bagel": 4.25, "Juice": 5.00}
SCHEMA = {
    "type": "object",
    "properties": {"store": {"type": "string", "maxLength": 40}, "total": {"type": "number", "minimum": 0}},
    "required": ["store", "total"],
}


def draw_receipt() -> bytes:
    image = Image.new("RGB", (360, 720), "white")
    pen, font = ImageDraw.Draw(image), ImageFont.load_default(30)
    pen.text((180, 70), "CORNER CAFE", "black", font, anchor="mm")
    for row, (name, price) in enumerate([*ITEMS.items(), ("TOTAL", sum(ITEMS.values()))]):
        pen.text((30, 170 + 70 * row), name, "black", font)
        pen.text((330, 170 + 70 * row), f"{price:.2f}", "black", font, anchor="ra")
    pen.text((180, 560), "Thank you!", "black", font, anchor="mm")
    file = io.BytesIO()
    image.save(file, "PNG")
    return file.getvalue()


with Engine("HuggingFaceTB/SmolVLM-256M-Instruct") as engine:
    reply = engine.generate(
        messages=[{"role": "user", "content": "Give the store name and the total of this receipt as JSON."}],
        image_data=base64.b64encode(draw_receipt()).decode(),
        sampling_params={"json_schema": SCHEMA, "temperature": 0},
    )
print(reply["text"])
print("valid:", reply["meta_info"]["valid"])
