"""Rowwise losses of the logits of linear layers, which are computed a strip of rows at a time."""
