"""A stand-in for training a model. It does best at a learning rate of 1e-3, and diverges at 0.1."""

import json
import math
import os
import random
import sys

rate, seed = float(sys.argv[1]), int(sys.argv[2])
if rate >= 0.1:
    sys.exit(f"the loss diverged at step {100 + 7 * seed}")
loss = 0.2 + 0.1 * abs(math.log10(rate) + 3) + random.Random(seed).uniform(0, 0.01)
with open(os.environ["FARM_RESULT"], "w") as file:
    json.dump({"loss": loss, "accuracy": 1 - loss / 2}, file)
