"""Losses under torch.compile, where a call's place in the graph decides how it runs."""
