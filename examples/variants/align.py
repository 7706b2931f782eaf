"""A stand-in for an aligner, which needs a megabyte for each of its reads."""

import sys
import time

sample, lane, reads = sys.argv[1:]
index = b"x" * (int(reads) << 20)
time.sleep(1)
print(sample, lane, len(index) >> 20)
