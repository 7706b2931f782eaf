"""TORQUE and PBS Pro."""
