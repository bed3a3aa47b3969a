"""A transformers pipeline on the npu."""

import torch_npu  # noqa: F401
from transformers import pipeline

MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
REVIEWS = ["A warm and clever film.", "I want my two hours back.", "Slow at first, but worth the wait."]


def classify(device="npu"):
    return pipeline("sentiment-analysis", MODEL, device=device)(REVIEWS, batch_size=len(REVIEWS))


if __name__ == "__main__":
    for review, result in zip(REVIEWS, classify()):
        print(f"{result['label']} {result['score']:.3f}  {review}")
