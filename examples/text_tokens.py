"""`spdlib.ProbeClassifier` on text: which part of SciPy does a function's description come from?

Run it with `python examples/text_tokens.py`, after `pip install transformers`.
"""

import inspect

import numpy as np
import torch
from scipy import integrate, interpolate, linalg, ndimage, optimize, signal
from sklearn.model_selection import StratifiedKFold, cross_val_score
from transformers import AutoModel, AutoTokenizer

import spdlib

MODEL = "distilbert/distilbert-base-uncased"

examples = {}  # The first paragraph of a description -> its package. Repeats count once.
for package in (integrate, interpolate, linalg, ndimage, optimize, signal):
    for name in package.__all__[:50]:
        if callable(function := getattr(package, name)) and function.__doc__:
            examples[inspect.getdoc(function).partition("\n\n")[0]] = package.__name__
labels = list(examples.values())

tokenizer, model = AutoTokenizer.from_pretrained(MODEL), AutoModel.from_pretrained(MODEL)
with torch.no_grad():
    inputs = (tokenizer(text, truncation=True, return_tensors="pt") for text in examples)
    tokens = [model(**words).last_hidden_state[0].numpy() for words in inputs]  # (length, 768) each

folds = StratifiedKFold(5, shuffle=True, random_state=0)
print(f"{len(tokens)} descriptions of 6 packages. Accuracy over five folds:")
for name, probe in {
    "mean of the tokens": spdlib.ProbeClassifier("gap"),
    "iSICE": spdlib.ProbeClassifier("isice", dim=128),
}.items():
    scores = 100 * cross_val_score(probe, tokens, labels, cv=folds)
    print(f"{name:20}{scores.mean():5.1f}% ± {scores.std(ddof=1) / np.sqrt(5):.1f}")
