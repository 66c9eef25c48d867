"""The Pyro program, and the parts that it is made of.

Tensors are ``(member, unit, time, ...)``, matching the three plates. Every parameter has a leading
member dimension. For a single member that dimension is 1, and draws take its place.
"""
