"""Ray imports this module in each idle process that will become a worker, while the driver plans the study.

No other process may import it. It must not initialize CUDA, because Ray sets CUDA_VISIBLE_DEVICES later.
"""

import os

from trainables.runtime.process import preload_modules

os.environ.setdefault("OMP_NUM_THREADS", "1")  # Ray sets it too, but only after the libraries would have read it
preload_modules("trainables.tune")
