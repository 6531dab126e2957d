"""Draws the sample images in examples/images."""

from pathlib import Path

from PIL import Image, ImageDraw, ImageFont


def house() -> Image.Image:
    image = Image.new("RGB", (640, 320), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 240, 640, 320), "forestgreen")
    draw.ellipse((530, 25, 610, 105), "yellow")
    draw.rectangle((160, 140, 340, 265), "firebrick")
    draw.polygon([(140, 140), (250, 55), (360, 140)], "saddlebrown")
    draw.rectangle((230, 195, 270, 265), "white")
    for left in (178, 288):
        draw.rectangle((left, 165, left + 34, 200), "lightyellow", "black", 2)
    draw.rectangle((440, 190, 460, 265), "saddlebrown")
    draw.ellipse((400, 110, 500, 210), "darkgreen")
    return image


def stop_sign() -> Image.Image:
    image = Image.new("RGB", (320, 640), "lightblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 560, 320, 640), "dimgray")
    draw.rectangle((152, 280, 168, 600), "gray")
    draw.regular_polygon((160, 170, 135), 8, fill="red", outline="white", width=8)
    draw.text((160, 170), "STOP", "white", ImageFont.load_default(80), "mm", stroke_width=2)
    return image


def receipt() -> Image.Image:
    image = Image.new("RGB", (640, 300), "white")
    draw = ImageDraw.Draw(image)
    font = ImageFont.load_default(34)
    draw.text((320, 40), "CORNER BAKERY", "black", font, "mm", stroke_width=1)
    for line, (item, price) in enumerate(
        [("Bread", "3.50"), ("Coffee", "2.75"), ("TOTAL", "6.25")]
    ):
        draw.text((60, 100 + 60 * line), item, "black", font)
        draw.text((580, 100 + 60 * line), f"${price}", "black", font, "ra")
    draw.line((60, 210, 580, 210), "black", 2)
    return image


if __name__ == "__main__":
    folder = Path(__file__).parent / "images"
    house().save(folder / "house.png")
    stop_sign().save(folder / "stop_sign.jpg", quality=90)
    receipt().save(folder / "receipt.webp", lossless=True)
