"""Formulas as data: graphs of a few primitives, which are differentiated here and run by torch or by KeOps.

Both backends therefore give the same values and derivatives, and a formula travels as text like any profile.
"""
