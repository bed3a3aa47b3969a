"""Find out why flan-t5 breaks in fp16, and cure it.

pip install transformers
python examples/flan_t5_overflow.py [report.html]
"""

import sys

from transformers import AutoTokenizer, T5EncoderModel

import npujax

NAME = "google/flan-t5-small"

model = T5EncoderModel.from_pretrained(NAME).half()
tokens = AutoTokenizer.from_pretrained(NAME)(
    "Translate to German: the house is wonderful.", return_tensors="pt"
)

# The 910B3 overflows to inf. The 910A saturates at 65504, so its wrong answer looks like any other.
report = npujax.compare(model, kwargs=tokens, chips=["Ascend910B3", "Ascend910A"])
print(report)
if len(sys.argv) > 1:
    report.to_html(sys.argv[1])

print("\nWith the remedy:\n")
print(npujax.compare(report.remedy.apply(model), kwargs=tokens).verdict)
