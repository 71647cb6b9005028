"""vLLM's own kernels as back ends of our ops. Importing this has the tuner time them beside the others.

They never serve a call. Each is called as vLLM calls it in a CUDA graph. What vLLM keeps ready is not timed.
vLLM itself is imported only when one runs, since that takes many seconds.
"""

from . import attention as attention
from . import experts as experts
from . import inductor as inductor
from . import products as products
from . import sampling as sampling
