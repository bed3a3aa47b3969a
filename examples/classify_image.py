"""ResNet-50 and ViT on the npu, in fp32 and fp16: `python examples/classify_image.py [IMAGE]`."""

import sys

import torch
import torch_npu  # noqa: F401
from PIL import Image, ImageDraw
from transformers import AutoImageProcessor, AutoModelForImageClassification

MODELS = ["microsoft/resnet-50", "google/vit-base-patch16-224"]


def draw_clock():
    image = Image.new("RGB", (448, 448), "tan")
    pen = ImageDraw.Draw(image)
    pen.circle((224, 224), 180, fill="white", outline="black", width=12)
    for hour in range(1, 13):
        at = 140 * 1j ** (hour / 3 - 1)
        pen.text((224 + at.real, 224 + at.imag), str(hour), fill="black", anchor="mm", font_size=40)
    pen.line([(160, 170), (224, 224), (320, 160)], fill="black", width=10)
    return image


@torch.no_grad()
def label(name, image, device="npu", dtype=torch.float32):
    model = AutoModelForImageClassification.from_pretrained(name).to(device, dtype)
    pixels = AutoImageProcessor.from_pretrained(name)(image, return_tensors="pt").pixel_values
    return model.config.id2label[model(pixels.to(device, dtype)).logits.argmax().item()]


if __name__ == "__main__":
    image = Image.open(sys.argv[1]).convert("RGB") if len(sys.argv) > 1 else draw_clock()
    for name in MODELS:
        for dtype in (torch.float32, torch.float16):
            print(name, dtype, label(name, image, dtype=dtype))
