"""Classify a batch with no server: the model runs in this process."""

from structgen import Engine

REVIEWS = ["The soup was cold and the waiter rude.", "Best noodles in town, we will be back!"]

with Engine("HuggingFaceTB/SmolLM2-360M-Instruct") as engine:
    prompts = [f"Review: {review}\nThe sentiment of this review is" for review in REVIEWS]
    replies = engine.generate(prompts, {"regex": " (positive|negative)", "temperature": 0})
    for review, reply in zip(REVIEWS, replies, strict=True):
        print(reply["text"].strip(), "-", review)
