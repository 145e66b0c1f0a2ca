"""Runs a formula of several reductions as one autograd node.

On a small batch, each node of autograd and each small tensor operation costs as much as a sweep. So a formula runs
once on ``symbols``, with a ``recorder`` in place of its reducer. The steps are differentiated in reverse, and written
out as one ``program`` that returns the value and its gradients. ``fusion`` finds that program for each call.
"""

from torchkme.gram.recording.fusion import fused

__all__ = ["fused"]
