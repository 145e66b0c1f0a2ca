"""Tells Dynamo to record these calls whole. Imported only while compiling, as Dynamo is slow to load."""

import torch

from torchkme.gram import _median, _rules

torch.compiler.allow_in_graph([_rules.product, _rules.form, _rules.dense, _rules.softmax, _median.pooled_median])
