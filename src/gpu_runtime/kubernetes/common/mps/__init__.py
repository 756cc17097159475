"""MPS and time-slicing intervals, for the device plugin and the DRA driver alike.

A control daemon must outlast a restart of either service, so neither runs one. They place `orders` in a
directory, and a process of its own, the `supervisor`, keeps a `daemon` and the GPUs' `modes` for each.
"""
