"""The methods, one per module. `contract.py` defines their base class, and `registry.py` finds one by name."""
