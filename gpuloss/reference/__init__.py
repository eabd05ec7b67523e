"""Each loss's terms in torch ops. Internal: choose them with `gpuloss.backend("torch")`."""

__all__: list[str] = []
