"""The parts that `farm.Client` is made of."""
