"""The 99% value at risk of the losses on stdin."""

import json
import os
import sys

losses = sorted(map(float, sys.stdin))
with open(os.environ["FARM_RESULT"], "w") as file:
    json.dump({"paths": len(losses), "var99": round(losses[len(losses) * 99 // 100])}, file)
