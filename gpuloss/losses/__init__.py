"""A module per family of losses. It has each one's reference in torch ops, its function and its
class, and lists the last two in `__all__`. `gpuloss.functional` and `gpuloss` hand them on.

A family's docstring starts with "Title: summary", which heads its part of the API reference.
"""

from gpuloss.losses.angular import *
from gpuloss.losses.binary import *
from gpuloss.losses.boxes import *
from gpuloss.losses.class_margins import *
from gpuloss.losses.classes import *
from gpuloss.losses.contrastive import *
from gpuloss.losses.counts import *
from gpuloss.losses.ctc import *
from gpuloss.losses.divergences import *
from gpuloss.losses.focal import *
from gpuloss.losses.linear import *
from gpuloss.losses.linear_tokens import *
from gpuloss.losses.margins import *
from gpuloss.losses.metric import *
from gpuloss.losses.mining import *
from gpuloss.losses.overlaps import *
from gpuloss.losses.ppo import *
from gpuloss.losses.regression import *
from gpuloss.losses.tokens import *
from gpuloss.losses.transducers import *
from gpuloss.losses.triplets import *
