"""What each op does to a freed axis that is no lane of it, and the edit that it needs for that."""

from . import cuts as cuts  # importing these registers their rules
from . import lookups as lookups
from . import mixing as mixing
from . import stated_sizes as stated_sizes
from . import windows as windows
