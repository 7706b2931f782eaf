"""A stand-in for a pricing model: a thousand simulated losses of one book on the day in DAY."""

import os
import random
import sys

book, batch = sys.argv[1:]
generator = random.Random(f"{os.environ['DAY']} {book} {batch}")
for _ in range(1000):
    print(generator.gauss(0, 1000 * len(book)))
